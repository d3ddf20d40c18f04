"""Problems as the command line names them: shapes and options, with no data."""

from __future__ import annotations

import re
from dataclasses import dataclass

from anyattn._core import dtypes
from anyattn._core.arrays import Form
from anyattn._core.checks import Window, flag, shown, whole_number
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.validate import validate

CACHE_DTYPES = {"int8": dtypes.INT8, "float8": dtypes.FLOAT8_E4M3FN}
"""By the last word of a variant's name."""
DTYPES = {
    "f64": dtypes.FLOAT64,
    "f32": dtypes.FLOAT32,
    "f16": dtypes.FLOAT16,
    "bf16": dtypes.BFLOAT16,
    "f8E4M3FNUZ": dtypes.FLOAT8_E4M3FNUZ,
    "f8E4M3FN": dtypes.FLOAT8_E4M3FN,
    "f8E5M2": dtypes.FLOAT8_E5M2,
    "i8": dtypes.INT8,
    "i32": dtypes.INT32,
}
LARGEST_SIZE = 999_999_999

_OTHER_SPELLINGS = {
    "f64": "fp64 double",
    "f32": "fp32 float single",
    "f16": "fp16 half",
    "bf16": "bfloat",
    "f8E4M3FNUZ": "fp8e4m3fnuz e4m3fnuz",
    "f8E4M3FN": "fp8e4m3fn e4m3fn",
    "f8E5M2": "fp8e5m2 e5m2",
    "i8": "s8 si8",
    "i32": "s32 si32",
}
_BY_SPELLING = {
    spelling: dtype
    for name, dtype in DTYPES.items()
    for spelling in (name.lower(), dtype.name.replace("_", ""), *_OTHER_SPELLINGS[name].split())
}
_AMBIGUOUS = {
    **dict.fromkeys(("f8", "fp8", "float8"), "f8E4M3FNUZ, f8E4M3FN or f8E5M2"),
    **dict.fromkeys(("e4m3", "f8e4m3", "fp8e4m3", "float8e4m3"), "f8E4M3FNUZ or f8E4M3FN"),
    "int": "i8 or i32",
    "16": "f16 or bf16",
}
_PROBLEM_NAME = re.compile(
    r"(?:attention_(?:bmnk1k2_)?|attention_bshd_([0-9]{1,9})x([0-9]{1,9})x)?"
    + r"([0-9]{1,9})x" * 5
    + r"([a-z]\w{0,30})"
)

PYTORCH, ONNX_RUNTIME, OPENVINO = "PyTorch", "ONNX Runtime", "OpenVINO"
ONNX_RUNTIME_GQA, OPENVINO_PAGED = "ONNX Runtime GQA", "OpenVINO paged"
FLEX_ATTENTION, FLASH_ATTENTION, CUDNN = "FlexAttention", "FlashAttention-2", "cuDNN"
PLAIN = "anyattn, plain"
"""anyattn itself, computing the same result without the feature that is measured."""
ONE_THREAD = "one thread"
"""anyattn itself, on a single thread."""


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    dtype: DType = dtypes.FLOAT32
    causal: bool = False
    window: Window | None = None
    shortest_padded: int | None = None
    """If set, a `(B, 1, Sq, Sk)` boolean mask keeps from this many to all of each entry's keys."""
    variant: str | None = None
    """A key of the benchmark's `VARIANTS`."""
    training: bool = False
    """Forward and backward, through PyTorch's autograd."""
    dropout_p: float = 0.0
    device: str | None = None
    """If set, the arrays are PyTorch tensors on this device."""
    rivals: tuple[str, ...] = (PYTORCH, ONNX_RUNTIME, OPENVINO)
    strided: bool = False
    """q, k and v are views of `(B, S, H, D)` memory, as a model's projections leave them."""
    score_deviation: float = 1.0
    """Well above 1, a few keys take nearly all of each row's weight."""
    layers: int = 1
    """Calls take turns on this many copies of K and V, so that those come from memory."""

    @property
    def rough_flops(self) -> int:
        """For budgets: it takes no time at any size, and ignores masks."""
        scores = self.queries * self.keys
        if self.causal:
            side = min(self.queries, self.keys)
            scores = side * self.keys - side * (side - 1) // 2
        if self.window and None not in self.window:
            scores = min(scores, self.queries * (1 + sum(side or 0 for side in self.window)))
        return 2 * self.batch * self.heads * scores * (self.head_size + self.value_size)

    @property
    def elements(self) -> int:
        """Of q, k, v and the output together."""
        rows = self.heads * self.queries + self.kv_heads * self.keys
        return self.batch * rows * (self.head_size + self.value_size)

    @property
    def shape_text(self) -> str:
        sizes = (self.batch, self.heads, self.kv_heads, self.queries, self.keys, self.head_size)
        text = ",".join(map(str, sizes))
        return text if self.value_size == self.head_size else f"{text}/{self.value_size}"

    def request(self, device: str = "cpu") -> Arguments:
        """A plain call on contiguous arrays of these shapes, which needs no memory."""

        def form(heads: int, length: int, size: int) -> Form:
            return Form.contiguous(self.dtype, (self.batch, heads, length, size), device)

        return Arguments(
            q=form(self.heads, self.queries, self.head_size),
            k=form(self.kv_heads, self.keys, self.head_size),
            v=form(self.kv_heads, self.keys, self.value_size),
            causal=self.causal,
            window=self.window,
        )

    def problem(self, device: str = "cpu") -> Problem:
        """With a cache in its own dtype, but without the case's other options."""
        request = self.request(device)
        if stored := CACHE_DTYPES.get((self.variant or "").rpartition("-")[2]):
            k, v = (Form.contiguous(stored, it.shape, device) for it in (request.k, request.v))
            request = request._replace(k=k, v=v)
        return validate(request, self.training)


def dtype_name(dtype: DType) -> str:
    return next(name for name, it in DTYPES.items() if it == dtype)


def dtype_named(text: str) -> DType:
    """The type that a person means by `f16`, `FP16`, `half` or `torch.float16`."""
    spelling = re.sub(r"^(torch|np|numpy|jnp|tf|tl)\.|[-_ ]", "", text.strip().lower())
    if spelling in _AMBIGUOUS:
        raise InputError(f"the dtype {shown(text)} could be {_AMBIGUOUS[spelling]}; write one")
    if spelling not in _BY_SPELLING:
        raise InputError(f"the dtype must be one of {', '.join(DTYPES)}; got {shown(text)}")
    return _BY_SPELLING[spelling]


def problem_name(case: Case) -> str:
    sizes = (case.batch * case.heads, case.queries, case.value_size, case.head_size, case.keys)
    return f"attention_{'x'.join(map(str, sizes))}x{dtype_name(case.dtype)}"


def parse_problem(
    name: str,
    *,
    heads: int | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    dtype: DType | None = None,
) -> Case:
    """The case that a name such as `attention_20x4096x64x64x4096xf16` stands for.

    After `attention_bshd_`, the batch, the heads and the KV heads take the first size's place.
    `dtype` stands in for one such as `fp8`, which says too little.
    """
    if not isinstance(name, str):
        raise InputError(f"the problem must be a name, got {shown(name)}")
    name = name.strip()
    match = _PROBLEM_NAME.fullmatch(name.lower())
    if not match:
        raise InputError(
            f"{shown(name)} is not a problem name such as attention_20x4096x64x64x4096xf16 "
            "(batch times heads, queries, V's head size, Q's head size, keys, dtype)"
        )
    *texts, spelling = filter(None, match.groups())
    *split, first, queries, value_size, head_size, keys = sizes = list(map(int, texts))
    if 0 in sizes:
        raise InputError(f"every size in {name} must be at least 1")
    batch, own_heads = split or (1, first)
    all_heads = batch * own_heads
    heads = own_heads if heads is None else whole_number("heads", heads, 1, LARGEST_SIZE)
    if kv_heads is None:
        kv_heads = heads if first == own_heads else first
    kv_heads = whole_number("kv_heads", kv_heads, 1, LARGEST_SIZE)
    if all_heads % heads:
        raise InputError(f"--heads {heads} must divide {all_heads}, the first size in {name}")
    if heads % kv_heads:
        raise InputError(f"--kv-heads {kv_heads} must divide the {heads} heads of {name}")
    if dtype and spelling.replace("_", "") in _AMBIGUOUS:
        name = name[: -len(spelling)] + (spelling := dtype_name(dtype))
    return Case(
        "problems", name, all_heads // heads, heads, kv_heads, queries, keys, head_size,
        value_size, dtype_named(spelling), flag("causal", causal),
    )  # fmt: skip
