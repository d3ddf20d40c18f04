"""What the ranks run. The tests judge the results, so that a failure leaves no rank waiting."""

import datetime
import os
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._call import training


def call(group, name, arguments, options):
    return getattr(anyattn.distributed, name)(*arguments, group=group, **options)


def call_with_tangent(group, name, first, *others):
    with forward_ad.dual_level():
        call(group, name, (forward_ad.make_dual(first, first.clone()), *others), {})


def train(group, tensors, grad_out, grad_lse, options, wrapper=None):
    """The results and the gradients of `tensors`, by name."""
    leaves = {name: tensor.requires_grad_() for name, tensor in tensors.items()}

    def attend():
        return anyattn.distributed.ring_attention(**leaves, **options, group=group, return_lse=True)

    with torch.autocast("cpu", torch.bfloat16) if wrapper == "autocast" else nullcontext():
        if wrapper in ("checkpoint", "reentrant"):
            reentrant = wrapper == "reentrant"
            out, lse = checkpoint(lambda _: attend(), leaves["q"], use_reentrant=reentrant)
        elif wrapper == "compile":
            out, lse = torch.compile(attend, backend="eager")()
        else:
            out, lse = attend()
    torch.autograd.backward((out, lse), (grad_out.to(out.dtype), grad_lse.to(lse.dtype)))
    results = {"out": out.detach(), "lse": lse.detach()}
    return results | {name: leaf.grad for name, leaf in leaves.items()}


def trace(group, tokens, options):
    """Each pass's events in order, and the numbers saved between them. A token has 2 x 8."""
    q, k, v = (torch.randn(1, 1, tokens, 8, requires_grad=True) for _ in "qkv")
    events, saved = [], []
    start = dist.batch_isend_irecv

    class Watched:
        def __init__(self, work):
            self._work = work

        def wait(self):
            events.append(("wait", None))
            self._work.wait()

    def watched_start(operations):
        events.append(("send", sum(it.tensor.nbytes for it in operations if it.op is dist.isend)))
        return [Watched(work) for work in start(operations)]

    def watched(kernel):
        def run(call, **keywords):
            events.append(("compute", (call.q.shape[2], call.k.shape[2])))
            return kernel(call, **keywords)

        return run

    kernels = {name: watched(getattr(training, name)) for name in ("forward", "backward")}
    with (
        mock.patch.object(dist, "batch_isend_irecv", watched_start),
        mock.patch.multiple(training, **kernels),
    ):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: saved.append(it.numel()) or it, lambda it: it
        ):
            out = anyattn.distributed.ring_attention(q, k, v, group=group, **options)
        forward = len(events)
        out.sum().backward()
    return {"forward": events[:forward], "backward": events[forward:], "saved": sum(saved)}


def differentiate_one_of_two(group, which, create_graph=False):
    q = torch.ones(4, 8, requires_grad=True)
    outs = [anyattn.distributed.ring_attention(q, q, q, group=group) for _ in range(2)]
    return torch.autograd.grad(outs[which].sum(), q, create_graph=create_graph)


def variant(name, table=None):
    """Functions cannot be sent to the ranks, so each makes its own."""
    ids = torch.arange(200).sqrt().long() // 2

    def relative(s, b, h, i, j, *, q_pos):
        return s * (1 + b) + table[h, q_pos - j + 100] + 0.01 * i

    return {
        "documents": {"mask_mod": anyattn.masks.documents(torch.stack([ids, ids.roll(-3)]))},
        "holes": {"mask_mod": lambda b, h, i, j: ((i + h) % 5 != j % 3) & (j < 2 * i + b)},
        "learned": {"score_mod": relative},
        "hidden": {"mask_mod": lambda b, h, i, j: j < 0},
        "short table": {"score_mod": lambda s, b, h, i, j: s + ids[:10][i]},
        "none": {},
    }[name]


def train_variant(group, tensors, grad_out, grad_lse, options, wrapper):
    """With no `wrapper`, a call in one process."""
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    call = leaves | options
    call |= variant(call.pop("variant"), call.pop("table", None))
    torch.manual_seed(0 if wrapper is None else dist.get_rank(group))
    attend = (
        partial(anyattn.distributed.ring_attention, group=group) if wrapper else anyattn.attention
    )
    out, lse = attend(**call, return_lse=True)
    torch.autograd.backward((out, lse), (grad_out, grad_lse))
    return {"out": out.detach(), "lse": lse.detach()} | {n: it.grad for n, it in leaves.items()}


def call_variant(group, tensor, name):
    return anyattn.distributed.ring_attention(tensor, tensor, tensor, group=group, **variant(name))


def trace_documents(group, tokens, lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return trace(group, tokens, {"causal": True, "mask_mod": anyattn.masks.documents(ids)})


def gradient_of_shard(group, whole, order):
    anyattn.distributed.shard(whole.requires_grad_(), 0, group=group, order=order).sum().backward()
    return whole.grad


def lose_a_rank(_, how, kernel):
    """The last rank dies, or gives up and keeps its connections, on reaching that kernel."""

    def fail(*arguments, **keywords):
        if how == "dies":
            os._exit(1)
        raise MemoryError

    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    is_last = dist.get_rank() == dist.get_world_size() - 1
    q = torch.ones(4, 8, requires_grad=True)
    with mock.patch.object(training, kernel, fail) if is_last else nullcontext():
        anyattn.distributed.ring_attention(q, q, q, group=group).sum().backward()
