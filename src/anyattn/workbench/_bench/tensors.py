"""Runs a workload on PyTorch tensors: on any device, and with or without gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyattn import masks
from anyattn._core.errors import UnsupportedError
from anyattn.workbench._bench import timing
from anyattn.workbench._bench.workload import Runnable, Workload

Attend = Callable[[Tensor, Tensor, Tensor], Any]

_QUEUED_CALLS = 10
_LENGTHS = 16
_ROW_STRIDES = 4096
_STRIDE_STEP = 16
"""Elements. Rows stay as well aligned as they were."""
_SHORTEST_CALL_SECONDS = 5e-6


def tensor(array: NDArray[Any], device: str | None = None) -> Tensor:
    # By way of integers, since PyTorch does not know NumPy's bfloat16.
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device or "cpu")


def as_array(result: Tensor | Sequence[Tensor]) -> NDArray[Any]:
    """The four tensors of a step go end to end. They are of like size, so any error shows."""
    whole = result if isinstance(result, Tensor) else torch.cat([it.flatten() for it in result])
    return whole.detach().cpu().to(torch.promote_types(whole.dtype, torch.float32)).numpy()


def ours(workload: Workload) -> Runnable:
    options = {
        name: tensor(it, workload.device) if isinstance(it, np.ndarray) else it
        for name, it in workload.options.items()
    }
    if workload.document_ids is not None:
        options["mask_mod"] = masks.documents(tensor(workload.document_ids, workload.device))
    if workload.block_mask:
        return through(_drop_in(workload), workload)
    learned = []
    if workload.relative_bias is not None:
        table = tensor(workload.relative_bias, workload.device)
        learned = [table.requires_grad_()] if workload.learns_bias else []
        options["score_mod"] = lambda score, b, h, i, j: score + table[h, i - j]
    return through(partial(workload.function, **options), workload, learned)


def _drop_in(workload: Workload) -> Attend:
    from torch.nn.attention import flex_attention as theirs

    from anyattn.integrations import flex_attention
    from anyattn.workbench._bench.peers import flex_attention as peer

    if workload.options.keys() != {"causal"}:
        raise UnsupportedError("the FlexAttention drop-in takes no back end and no tiles")
    maker = flex_attention if workload.block_mask == "our" else theirs
    lengths = workload.q.shape[2], workload.k.shape[2]
    blocks = maker.create_block_mask(peer.mask_mod(workload), None, None, *lengths, workload.device)
    return partial(flex_attention.flex_attention, block_mask=blocks)


def through(attend: Attend, workload: Workload, learned: Sequence[Tensor] = ()) -> Runnable:
    q, k, v = (tensor(it, workload.device) for it in (workload.q, workload.k, workload.v))
    runnable = Runnable(partial(attend, q, k, v), as_array)
    if workload.grad_out is not None:
        grad_out = tensor(workload.grad_out, workload.device)
        runnable = Runnable(step_of(attend, q, k, v, grad_out, learned=learned), as_array)
    elif workload.tangents:
        tangents = tuple(tensor(it, workload.device) for it in workload.tangents)
        runnable = Runnable(partial(torch.func.jvp, attend, (q, k, v), tangents), as_array)
    elif workload.views:
        runnable = _on_fresh_views(attend, _views(q, k, v, workload.views == "new"))
        runnable = runnable._replace(checked=(workload, runnable.call))  # Before any is queued.
    if not q.is_cuda:
        return runnable
    # A decode step is shorter than its launch, so a server would replay it from a graph.
    is_decode = q.shape[-2] == 1 and workload.grad_out is None and not workload.views
    replays = is_decode and workload.options.keys() <= {"backend", "tiles", "causal"}
    call = queued(runnable.call, replays)
    return runnable._replace(call=call, borrowed=(q, k, v), repeats=_QUEUED_CALLS)


def step_of(
    attend: Attend, *tensors: Tensor, learned: Sequence[Tensor] = ()
) -> Callable[[], Sequence[Tensor]]:
    """From q, k, v and the output's gradient, it gives the output and the other gradients."""
    *inputs, grad_out = tensors
    leaves = [it.detach().requires_grad_() for it in inputs]

    def step() -> Sequence[Tensor]:
        out = attend(*leaves)
        return (out, *torch.autograd.grad(out, [*leaves, *learned], grad_out))

    return step


def queued(call: Callable[[], Any], from_graph: bool = False) -> Callable[[], Any]:
    """Several calls and one wait for the GPU, so that launches overlap the work."""

    def enqueue() -> Any:
        for _ in range(_QUEUED_CALLS):
            result = call()
        return result

    def run() -> Any:
        result = enqueue()
        torch.cuda.synchronize()
        return result

    if not from_graph:
        return run
    call()  # Nothing may compile during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = enqueue()

    def replay() -> Any:
        graph.replay()
        torch.cuda.synchronize()
        return captured

    return replay


def gpu_name(device: str) -> str:
    return torch.cuda.get_device_name(device)


def read_bandwidth(device: str, nbytes: int) -> float:
    """Bytes per second of a plain read on a GPU."""
    data = torch.randn(nbytes // 4, device=device)
    return _QUEUED_CALLS * nbytes / timing.time_turn(queued(data.sum))


def _views(q: Tensor, k: Tensor, v: Tensor, are_new: bool) -> Iterator[list[Tensor]]:
    """The tensors of one sequence, then views of them with up to 15 fewer keys, without end.

    New ones differ only in their strides: no batch stride comes twice, and q's heads move apart.
    """
    noise = torch.randn(q.shape[1] * _ROW_STRIDES * _STRIDE_STEP, dtype=q.dtype, device=q.device)
    memory = torch.cat([q.flatten(), noise])
    for number in itertools.count():
        keys, moved = max(k.shape[2] - number % _LENGTHS, 1), number * are_new
        head_stride = q.stride(1) + moved // _LENGTHS % _ROW_STRIDES * _STRIDE_STEP
        batch_stride = q.shape[1] * head_stride + moved * _STRIDE_STEP
        yield [
            memory.as_strided(q.shape, (batch_stride, head_stride, *q.stride()[2:])),
            *(
                it.as_strided(
                    (*it.shape[:2], keys, it.shape[3]),
                    (it.stride(0) + moved * _STRIDE_STEP, *it.stride()[1:]),
                )
                for it in (k, v)
            ),
        ]


def _on_fresh_views(attend: Attend, views: Iterator[list[Tensor]]) -> Runnable:
    """Making and freeing views costs as much as a short call, so both happen between turns."""
    made: list[list[Tensor]] = []
    supply = views

    def before_turn() -> None:
        nonlocal supply
        made[:] = itertools.islice(views, int(timing.TURN_SECONDS / _SHORTEST_CALL_SECONDS))
        supply = itertools.chain(made, views)

    return Runnable(lambda: attend(*next(supply)), as_array, before_turn=before_turn)
