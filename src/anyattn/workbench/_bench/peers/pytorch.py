"""PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from anyattn.workbench._bench.contenders import Contender
from anyattn.workbench._bench.peers.arrangements import Arrangement, arrangements
from anyattn.workbench._bench.tensors import as_array, tensor, through
from anyattn.workbench._bench.workload import SCALES, Runnable, Workload, aligned

VERSION = str(torch.__version__)


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    torch.set_num_threads(threads)
    if "cu_seqlens_q" in workload.options:
        yield Contender("SDPA loop over views", partial(_loop, workload, copied=False))
        yield Contender("SDPA loop over copies", partial(_loop, workload, copied=True))
        return
    if workload.tangents:  # Its fused kernels have no forward mode.
        for math in _one_kernel(SDPBackend.MATH, workload, threads):
            yield math._replace(form="SDPA, math back end")
        return
    if workload.grad_out is not None:
        yield Contender("SDPA", partial(_train, workload, repeat=False))
        if workload.q.shape[1] != workload.k.shape[1]:
            yield Contender("SDPA, K and V repeated", partial(_train, workload, repeat=True))
        return
    for given in arrangements(workload, takes_groups=True, takes_strides=True):
        if workload.is_quantised:
            scales = [workload.options[name] for name in SCALES]
            yield Contender(
                given.form("SDPA", "dequantised"),
                partial(_set_up, given, widen=True, scales=scales),
            )
            continue
        yield Contender(given.form("SDPA"), partial(_set_up, given, widen=False))
        if given.q.itemsize == 2:
            # Faster on processors without 16-bit arithmetic, conversions included.
            yield Contender(given.form("SDPA", "via float32"), partial(_set_up, given, widen=True))


def _one_kernel(kernel: SDPBackend, workload: Workload, threads: int) -> Iterator[Contender]:
    """For a plain workload that is causal only with as many queries as keys."""
    causal = workload.options.get("causal", False)
    grouped = workload.q.shape[1] != workload.k.shape[1]

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    yield Contender("in PyTorch's SDPA", partial(through, attend, workload))


flash_contenders = partial(_one_kernel, SDPBackend.FLASH_ATTENTION)
cudnn_contenders = partial(_one_kernel, SDPBackend.CUDNN_ATTENTION)


def _set_up(given: Arrangement, *, widen: bool, scales: Sequence[float] = ()) -> Runnable:
    q, k, v = map(tensor, (given.q, given.k, given.v))
    options: dict[str, Any] = {}
    mask = given.additive_mask(np.dtype(np.float32) if widen else given.q.dtype)
    if mask is not None:
        options["attn_mask"] = tensor(mask)
    if given.causal:
        options["is_causal"] = True
    if q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True

    def widened() -> torch.Tensor:
        return scaled_dot_product_attention(q.float(), k.float(), v.float(), **options).to(q.dtype)

    def dequantised() -> torch.Tensor:
        q_scale, k_scale, v_scale = scales
        scale = q_scale * k_scale / q.shape[3] ** 0.5
        out = scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale, **options)
        return out.mul_(v_scale)

    return Runnable(
        dequantised
        if scales
        else widened
        if widen
        else partial(scaled_dot_product_attention, q, k, v, **options),
        lambda result: as_array(result).reshape(given.out_shape),
    )


def _train(workload: Workload, *, repeat: bool) -> Runnable:
    """Repeating heads is timed, since their gradients have to be summed again."""
    group = workload.q.shape[1] // workload.k.shape[1]
    causal, dropout_p = workload.options.get("causal", False), workload.options.get("dropout_p", 0)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout_p: float) -> torch.Tensor:
        if repeat:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        return scaled_dot_product_attention(
            q, k, v, dropout_p=dropout_p, is_causal=causal, enable_gqa=group > 1 and not repeat
        )

    runnable = through(partial(attend, dropout_p=dropout_p), workload)
    if not dropout_p:
        return runnable
    # PyTorch drops weights by a pattern of its own.
    unchanged = through(partial(attend, dropout_p=0.0), workload).call
    return runnable._replace(checked=(workload.with_options(dropout_p=0.0), unchanged))


def _loop(workload: Workload, *, copied: bool) -> Runnable:
    """One call for each sequence. Cutting the inputs and joining the results are not timed."""
    sequences = [
        [tensor(aligned(array) if copied else array) for array in (it.q, it.k, it.v)]
        for it in workload.sequences()
    ]
    causal = workload.options.get("causal", False)
    return Runnable(
        lambda: [scaled_dot_product_attention(q, k, v, is_causal=causal) for q, k, v in sequences],
        lambda results: as_array(torch.cat(results, dim=2)[0].transpose(0, 1)),
    )
