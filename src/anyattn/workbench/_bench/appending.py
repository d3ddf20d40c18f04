"""Times the writing of a KV cache. Each form is checked by attending to what it wrote."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import anyattn
from anyattn._core.errors import UnsupportedError
from anyattn.integrations.flash_attn import flash_attn_with_kvcache
from anyattn.workbench._bench.tensors import as_array, tensor
from anyattn.workbench._bench.workload import PAGE_SIZE, Runnable, Workload

_CAPACITY = 256
_ROTARY_BASE = 10_000


def ours(workload: Workload) -> Runnable:
    if "backend" in workload.options:
        raise UnsupportedError("appending is timed on the CPU back end only")
    if workload.appends in ("token", "turned token"):
        return _token(workload)
    return _prompt(workload) if workload.appends == "prompt" else _copy(workload)


def _token(workload: Workload) -> Runnable:
    """The last key and value are new."""
    q, k, v = (tensor(it).transpose(1, 2) for it in (workload.q, workload.k, workload.v))
    batch, length = len(k), k.shape[1] - 1
    caches = k.new_zeros(2, batch, _CAPACITY, *k.shape[2:])
    caches[0, :, :length], caches[1, :, :length] = k[:, :length], v[:, :length]
    q, k, v = (it[:, -1:].contiguous() for it in (q, k, v))
    cos = sin = None
    if workload.appends == "turned token":
        frequencies = _ROTARY_BASE ** -torch.arange(0, 1, 2 / q.shape[3], dtype=torch.float64)
        turns = (1j * torch.arange(_CAPACITY)[:, None] * frequencies).exp()
        cos, sin = turns.real.to(q.dtype), turns.imag.to(q.dtype)
        # Turned back here, so that the result is the plain call's.
        q, k = (
            (it.double().view(turns.dtype) / turns[length]).view(torch.float64).to(it.dtype)
            for it in (q, k)
        )
    lengths = torch.full((batch,), length, dtype=torch.int32)
    call = partial(flash_attn_with_kvcache, q, caches[0], caches[1], k, v, cos, sin, lengths)
    return Runnable(call, lambda out: as_array(out.transpose(1, 2)))


def _prompt(workload: Workload) -> Runnable:
    assert workload.plain
    q, k, v = map(tensor, (workload.q, workload.plain.k, workload.plain.v))
    batch, heads, keys, size = k.shape
    count = batch * -(-keys // PAGE_SIZE)
    table = torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(batch, -1)
    k_pages, v_pages = torch.zeros(2, count, PAGE_SIZE, heads, size, dtype=torch.int8)
    k_scale, v_scale = torch.zeros(2, count, PAGE_SIZE, heads, 1)

    def call() -> Tensor:
        lengths: Tensor = anyattn.append_to_pages(
            k_pages, v_pages, k, v, table, 0, k_scale=k_scale, v_scale=v_scale
        )
        return lengths

    def attend() -> Tensor:
        return anyattn.paged_attention(
            q, k_pages, v_pages, table, call(), k_scale=k_scale, v_scale=v_scale
        )

    return Runnable(call, as_array, checked=(workload, attend))


def _copy(workload: Workload) -> Runnable:
    q, k, v = map(tensor, (workload.q, workload.k, workload.v))
    k_copy, v_copy = torch.zeros_like(k), torch.zeros_like(v)

    def call() -> tuple[Tensor, Tensor]:
        return k_copy.copy_(k), v_copy.copy_(v)

    return Runnable(
        call,
        as_array,
        checked=(workload, lambda: anyattn.attention(q, *call())),
        before_turn=lambda: torch.set_num_threads(anyattn.get_num_threads()),
    )
