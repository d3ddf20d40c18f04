"""PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from anyattn.bench.contenders import Contender, Runnable
from anyattn.bench.peers.arrangements import Arrangement, arrangements
from anyattn.bench.workload import Workload

VERSION = str(torch.__version__)


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    torch.set_num_threads(threads)
    for given in arrangements(workload, takes_groups=True):
        yield Contender(given.form("SDPA"), partial(_set_up, given, widen=False))
        if given.q.itemsize == 2:
            # Faster on processors without 16-bit arithmetic, conversions included.
            yield Contender(given.form("SDPA", "via float32"), partial(_set_up, given, widen=True))


def _set_up(given: Arrangement, *, widen: bool) -> Runnable:
    q, k, v = map(_tensor, (given.q, given.k, given.v))
    options: dict[str, Any] = {}
    mask = given.additive_mask(np.dtype(np.float32) if widen else given.q.dtype)
    if mask is not None:
        options["attn_mask"] = _tensor(mask)
    if given.causal:
        options["is_causal"] = True
    if q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True

    def widened() -> torch.Tensor:
        return scaled_dot_product_attention(q.float(), k.float(), v.float(), **options).to(q.dtype)

    return Runnable(
        widened if widen else partial(scaled_dot_product_attention, q, k, v, **options),
        lambda result: result.double().numpy().reshape(given.out_shape),
    )


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    # By way of integers, since PyTorch does not know NumPy's bfloat16.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
