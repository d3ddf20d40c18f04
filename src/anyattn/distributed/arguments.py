"""One rank's arguments to a sharded attention call, checked as `attention` would check them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from anyattn._api.calls import check_keywords
from anyattn._api.merging import Partial
from anyattn._call.parsing import bounded_number
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array
from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch import tensors
from anyattn._frameworks.torch.operands import decode_functions, encode_functions, trace
from anyattn._frameworks.torch.routing import autocast
from anyattn._problem.options import FUNCTIONS, MAX_OFFSET, Arguments

_ALWAYS_SUPPORTED = (
    "scale", "causal", "window", "q_offset", "softcap", "alibi_slopes", "sinks",
    "layout", "return_lse", "validate",
)  # fmt: skip


def needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and tensors.needs_gradient(value)


def within_limits(offset: int) -> int:
    """A shard's position can push an allowed `q_offset` just past what a kernel takes."""
    return max(-MAX_OFFSET, min(offset, MAX_OFFSET))


def sink_keys(sinks: torch.Tensor, out: torch.Tensor) -> Partial:
    """Sinks act as one more key, whose value is zero. `out` is `(B, H, S, D)`."""
    return Partial(out.new_zeros(()), sinks.to(out.dtype)[..., None, None])


class ShardArguments:
    def __init__(
        self,
        function: str,
        qkv: tuple[torch.Tensor, ...],
        keywords: dict[str, Any],
        also_supported: Collection[str] = (),
    ) -> None:
        check_keywords(function, keywords)
        _check_supported(function, keywords, (*_ALWAYS_SUPPORTED, *also_supported))
        for name, tensor in zip("qkv", qkv, strict=True):
            tensors.check_tensor(name, tensor)
        self.options = options = autocast(Arguments(*qkv, **keywords))
        self.q, self.k, self.v = options.q, options.k, options.v
        # The default offset belongs to the whole sequence, so one rank's lengths cannot tell it.
        own = options._replace(q_offset=0) if options.q_offset is None else options
        functions = {name: it for name in FUNCTIONS if (it := getattr(own, name)) is not None}
        encoded = encode_functions({n: trace(n, it, self.q) for n, it in functions.items()})
        self.functions: str = encoded.get("functions", "[]")
        self.tables: list[torch.Tensor] = encoded.get("tables", [])
        with torch.no_grad():
            own = own._replace(**decode_functions(self.functions, self.tables))
            self.problem, _, self.inputs, _ = prepare_call(own)
        self.q_offsets = None if options.q_offset is None else self.inputs.q_offset
        self.slopes = self._per_head(options.alibi_slopes, self.inputs.alibi_slopes)
        self.sinks = self._per_head(options.sinks, self.inputs.sinks)
        self.heads_last = str(options.layout) == "bshd" and self.q.ndim > 2
        self.sum_dtype: torch.dtype = getattr(torch, self.problem.sum_dtype.name)
        self.out_dtype: torch.dtype = getattr(torch, self.problem.out.dtype.name)
        # A GPU has matrix instructions only for weights, and so results, that are as narrow as q.
        self.part_dtype = self.sum_dtype if self.q.is_cpu else self.out_dtype

    def terms(self) -> dict[str, object]:
        """What every rank must have alike."""
        problem, offsets = self.problem, self.q_offsets
        return {
            "the number of axes": self.q.ndim,
            "layout": self.options.layout,
            "the batch size": problem.batch,
            "q's heads": problem.heads,
            "k's heads": problem.kv_heads,
            "q's head size": problem.head_size,
            "v's head size": problem.value_size,
            "the dtypes of q, k and v": f"{problem.q.dtype}, {problem.k.dtype}, {problem.v.dtype}",
            "the kind of device": self.q.device.type,
            "scale": problem.scale,
            "causal": problem.causal,
            "window": problem.window,
            "q_offset": None if offsets is None else offsets.tolist(),
            "softcap": self.inputs.softcap,
            "alibi_slopes": None if self.slopes is None else self.slopes.tolist(),
            "sinks": None if self.sinks is None else self.sinks.tolist(),
        }

    def as_bhsd(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        return tensor.transpose(1, 2) if self.heads_last else tensor

    def result(self, out: torch.Tensor, lse: torch.Tensor) -> Any:
        """What the caller gets for a `(B, H, S, D)` result."""
        out = (out.transpose(1, 2) if self.heads_last else out).contiguous()
        for _ in range(4 - self.q.ndim):
            out, lse = out.squeeze(0), lse.squeeze(0)
        return (out, lse) if self.options.return_lse else out

    def _per_head(self, given: Any, borrowed: Array | None) -> torch.Tensor | None:
        if borrowed is None:
            return None
        if isinstance(given, torch.Tensor):
            return given.clone()
        return torch.from_numpy(borrowed.to_numpy().astype(np.float64)).to(self.q.device)


def _check_supported(function: str, options: dict[str, Any], supported: Collection[str]) -> None:
    for name, value in options.items():
        given = bounded_number(name, value) if name == "dropout_p" else value is not None
        if given and name not in supported:
            raise UnsupportedError(
                f"{function} does not support {name} on any back end; "
                f"it takes {', '.join(supported)}"
            )
