"""What a kernel is given. A `Spec` changes its code, and the rest is read at run time."""

from __future__ import annotations

from typing import Any, NamedTuple

STORED = (
    *("float64", "float32", "float16", "bfloat16", "bool"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
STRETCHES = 256
"""The most parts that a block mask tells apart, across from one block."""


class View(NamedTuple):
    """An array. Strides are in elements."""

    base: Any
    strides: tuple[int, ...]
    stored: int
    """Its dtype's place in `STORED`: a pointer to bytes does not tell what they hold."""


class Vectors(View):
    """A view whose rows are read in wide loads. Its kernels depend on how those are aligned."""


class Wide(int):
    """An integer that a kernel takes in 64 bits."""


class Dropping(NamedTuple):
    seed: Wide
    threshold: int
    gain: float
    first_row: Wide
    first_key: Wide


class Arrays(NamedTuple):
    """Tensors and their scales are `(B, H, S, ...)`, as in `Problem`."""

    q: View
    k: View
    v: View
    mask: View | None = None
    """As int32, it has a bit for each key."""
    bias: View | None = None
    q_scale: View | None = None
    k_scale: View | None = None
    v_scale: View | None = None
    sinks: View | None = None
    kv_lengths: View | None = None
    q_lengths: View | None = None
    q_offset: View | None = None
    cu_seqlens_q: View | None = None
    cu_seqlens_k: View | None = None
    block_table: View | None = None
    kv_indices: View | None = None
    """Each list sorted, so that repeats lie side by side."""
    adjustment: tuple[Any, ...] | None = None
    """Like the next two, the values that an expression captured."""
    score_mod: tuple[Any, ...] | None = None
    mask_mod: tuple[Any, ...] | None = None
    dropout: Dropping | None = None
    block_mask: View | None = None
    """`(B, H, blocks, STRETCHES)`: whether the masks hide a stretch, leave it whole, or neither."""
    end: None = None
    """Triton 3.6 needs a constant after a record's last array; see `launch.build`."""


class Results(NamedTuple):
    out: View
    lse: View | None
    stats: View | None
    """Each row's maximum and sum, for the backward pass."""
    parts: View | None = None
    """Like `part_stats`, it has a run of batch entries for each split of the keys."""
    part_stats: View | None = None
    end: None = None


class Flow(NamedTuple):
    """What the backward pass reads and writes besides."""

    out: View
    stats: View
    grad_out: View
    grad_lse: View | None
    grad_q: View
    grad_k: View
    grad_v: View
    grad_mask: View | None
    grad_bias: View | None
    grad_sinks: View | None
    terms: View
    """`(B, H, 4, Sq)`, from its first kernel to its second."""
    end: None = None


class Sizes(NamedTuple):
    batch: int
    heads: int
    group: int
    queries: int
    keys: int
    q_entries: int
    q_tokens: int
    k_entries: int
    k_tokens: int
    left: Wide
    right: Wide
    scale: float
    listed_keys: int


class Grid(NamedTuple):
    """Programs are `lanes` (batch entries times heads) by `blocks`, by `splits` of the keys."""

    lanes: int
    blocks: int
    bundle: int
    """Lanes that run side by side, and so share the cache."""
    splits: int = 1
    stretches: int = 0
    """Those that the block mask has for each block, or 0 if it is left unwritten."""


class Spec(NamedTuple):
    block_q: int
    block_kv: int
    head_size: int
    value_size: int
    head_block: int
    tail_block: int
    """For the channels of q and k past `head_block`, or 0."""
    value_block: int
    score_operands: str
    """The dtype in which q and k are multiplied."""
    value_operands: str
    fold: int
    """Query heads that share a block's rows."""
    block_rows: int
    """The rows from one block to the next: `block_q`, or with `kv_indices` one query's `fold`."""
    page_size: int
    bounds_left: bool
    bounds_right: bool
    raw_scores: bool
    """Nothing but a positive scale acts on the scores, so it can wait for the exponent."""
    fused_exponent: bool
    """Whether a first pass scales and shifts a score in one instruction, with a rounded shift."""
    mask_by_row: bool
    """If not, all queries share one row of the mask, which is read once."""
    bias_by_row: bool
    k_scale_by_channel: bool
    v_scale_by_channel: bool
    v_scale_by_key: bool
    adjustment: Any = None
    """Like the rest, a lowered expression."""
    score_mod: Any = None
    mask_mod: Any = None
    adjustment_slope: Any = None
    score_mod_slope: Any = None
    adjustment_learning: Any = None
    score_mod_learning: Any = None
