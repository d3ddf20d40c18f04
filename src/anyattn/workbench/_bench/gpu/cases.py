"""The GPU suite's cases, and the work that each cannot avoid."""

from __future__ import annotations

from typing import NamedTuple

_TOKENS, _WIDTH = 16384, 2048
_OPTIONS = ("causal", "window", "softcap", "alibi", "documents")


class GpuCase(NamedTuple):
    group: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    alibi: bool = False
    documents: int = 0
    """Of equal length, between which a `mask_mod` hides everything."""
    dtype: str = "float16"

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, self[1:7]))
        options = [name for name in _OPTIONS if getattr(self, name)]
        return "-".join([sizes, self.dtype, *options])

    @property
    def flops(self) -> float:
        """Over visible scores. The backward pass counts as two and a half forward ones."""
        reach = self.keys if self.window is None else self.window + 1
        scores = self.queries * self.keys
        if self.causal:
            length = self.queries // (self.documents or 1)
            scores = sum(min(row % length + 1, reach) for row in range(self.queries))
        passes = 3.5 if self.group == "train" else 1
        return passes * 4 * self.batch * self.heads * scores * self.head_size

    @property
    def cache_bytes(self) -> int:
        return 2 * 2 * self.batch * self.kv_heads * self.keys * self.head_size


def _square(group: str, length: int, head_size: int, causal: bool) -> GpuCase:
    heads = _WIDTH // head_size
    return GpuCase(group, _TOKENS // length, heads, heads, length, length, head_size, causal)


CASES = (
    *(
        _square(group, length, head_size, causal)
        for group in ("prefill", "train")
        for head_size in (64, 128)
        for length in (4096, 16384)
        for causal in (False, True)
    ),
    _square("prefill", 1024, 128, True),
    _square("prefill", 8192, 256, True),
    GpuCase("prefill", 2, 32, 8, 8192, 8192, 128, True, dtype="bfloat16"),
    GpuCase("train", 2, 32, 8, 8192, 8192, 128, True, dtype="bfloat16"),
    GpuCase("decode", 1, 32, 8, 1, 65536, 128),
    GpuCase("decode", 16, 32, 8, 1, 8192, 128),
    GpuCase("decode", 64, 32, 8, 1, 2048, 128),
    GpuCase("decode", 8, 32, 32, 1, 8192, 64),
    _square("variants", 8192, 128, True)._replace(window=1024),
    _square("variants", 8192, 128, True)._replace(softcap=30.0),
    _square("variants", 8192, 128, True)._replace(alibi=True),
    _square("variants", 8192, 128, True)._replace(documents=4),
)
