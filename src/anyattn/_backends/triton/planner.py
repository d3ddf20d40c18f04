"""Chooses tiles, warps, pipeline stages and key splits for a problem on a GPU."""

from __future__ import annotations

from typing import NamedTuple

from anyattn._backends.protocol import Tiles
from anyattn._backends.sizes import ceil_div, mean_queries, power_of_two
from anyattn._backends.triton.devices import Gpu
from anyattn._backends.triton.records import STRETCHES, Grid, Sizes, Spec, Wide
from anyattn._core.checks import UNBOUNDED
from anyattn._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from anyattn._problem.model import Problem
from anyattn._problem.visibility import reach

SMALLEST_BLOCK = 16
MOST_SPLITS = 64
_LARGEST_BLOCK = 128
_MOST_DECODE_ROWS = 64
_DECODE_PROGRAMS = 2
"""For each multiprocessor."""
_FEWEST_KEYS_IN_A_SPLIT = 256
_MOST_QUERIES_TO_SPLIT = 127
_FEWEST_KEYS_FOR_A_BLOCK_MASK = 512
_CACHE_BYTES = 16 << 20
_WIDEST_BLOCK = 512
_ROOMY_SHARED_BYTES = 160 << 10
_ONE_PAGE = 1 << 30
"""Stands for the size of a sequence's only page, so that a new capacity compiles nothing."""


class Shape(NamedTuple):
    """The shape of one program."""

    block_q: int
    block_kv: int
    warps: int
    stages: int
    descriptors: bool = False


# By the width of the heads. The second backward kernel keeps two sums in registers, which leaves
# wide heads room for few rows.
_HOPPER = {
    ("plain", 64): Shape(128, 128, 8, 3, True),
    ("plain", 128): Shape(128, 128, 8, 3, True),
    ("plain", 256): Shape(128, 64, 8, 2, True),
    ("variant", 64): Shape(128, 64, 8, 3, True),
    ("variant", 128): Shape(128, 64, 8, 3, True),
    ("variant", 256): Shape(128, 64, 8, 2, True),
    ("by queries", 64): Shape(128, 64, 8, 3, True),
    ("by queries", 128): Shape(128, 64, 8, 3, True),
    ("by queries", 256): Shape(32, 32, 8, 2),
    ("by keys", 64): Shape(64, 128, 8, 3, True),
    ("by keys", 128): Shape(32, 128, 8, 3, True),
    ("by keys", 256): Shape(32, 32, 8, 2),
}


class Choice(NamedTuple):
    shape: Shape
    spec: Spec
    grid: Grid


def choose(problem: Problem, tiles: Tiles, gpu: Gpu) -> Choice:
    packed = problem.is_packed
    queries = mean_queries(problem)
    # Folding reads K and V once for a group, which pays whenever a head alone leaves rows spare.
    fold = max(problem.group, 1) if queries < _LARGEST_BLOCK else 1
    rows = min(problem.group, _MOST_DECODE_ROWS) if problem.is_indexed else queries * fold
    shape = with_tiles(forward_shape(problem, rows, gpu), tiles, problem, gpu)
    if problem.is_indexed:  # Only the heads of one query share their keys.
        fold = max(n for n in range(1, shape.block_q + 1) if max(problem.group, 1) % n == 0)
        shape = shape._replace(block_q=block_for(fold), descriptors=False)
    spec = spec_of(problem, shape, fold)
    tokens = problem.q.shape[2]
    grid = grid_of(problem, problem.heads // fold, tokens * fold, spec.block_rows, packed)
    splits = _splits(problem, grid, rows, gpu) if may_split(problem) else 1
    stretches = _stretches(problem, problem.keys, spec.block_kv)
    return Choice(shape, spec, grid._replace(splits=splits, stretches=stretches))


def choose_backward(problem: Problem, tiles: Tiles, gpu: Gpu) -> tuple[Choice, Choice]:
    """The kernel that owns blocks of queries, and the one that owns blocks of keys."""
    by_q, by_k = (with_tiles(it, tiles, problem, gpu) for it in backward_shapes(problem, gpu))
    packed = problem.is_packed
    q_grid = grid_of(problem, problem.heads, problem.q.shape[2], by_q.block_q, packed)
    k_grid = grid_of(problem, problem.kv_heads, problem.k.shape[2], by_k.block_kv, packed)
    q_grid = q_grid._replace(stretches=_stretches(problem, problem.keys, by_q.block_kv))
    k_grid = k_grid._replace(stretches=_stretches(problem, problem.queries, by_k.block_q))
    return (
        Choice(by_q, spec_of(problem, by_q, 1), q_grid),
        Choice(by_k, spec_of(problem, by_k, 1), k_grid),
    )


def grid_of(problem: Problem, heads: int, rows: int, block: int, packed: bool) -> Grid:
    lanes = heads if packed else heads * problem.batch
    blocks = rows // block + problem.batch if packed else ceil_div(rows, block)
    lane_bytes = problem.keys * (problem.head_size + problem.value_size) * problem.k.dtype.size
    bundle = min(power_of_two(_CACHE_BYTES // max(lane_bytes, 1) + 1) // 2, lanes)
    return Grid(lanes, blocks, max(bundle, 1))


def may_split(problem: Problem) -> bool:
    """Whether its kernel can split the keys. That does not depend on their number."""
    return not problem.training and (
        problem.is_indexed or mean_queries(problem) <= _MOST_QUERIES_TO_SPLIT
    )


def has_block_mask(problem: Problem) -> bool:
    return bool(problem.options.mask or problem.options.mask_mod) and not problem.is_indexed


def _stretches(problem: Problem, length: int, block: int) -> int:
    """Looking for the blocks that masks hide takes a kernel of its own, which short calls skip."""
    is_worthwhile = has_block_mask(problem) and problem.keys >= _FEWEST_KEYS_FOR_A_BLOCK_MASK
    return min(ceil_div(length, block), STRETCHES) if is_worthwhile else 0


def packs_mask(problem: Problem) -> bool:
    """Whether a boolean mask has so many rows that the kernels should read it as bits."""
    mask = problem.options.mask
    is_by_row = mask and mask.dtype == BOOL and mask.strides[2] and 0 not in mask.shape
    return bool(is_by_row) and has_many_rows(problem) and not problem.is_indexed


def has_many_rows(problem: Problem) -> bool:
    return mean_queries(problem) > _MOST_DECODE_ROWS


def block_mask_reads_bias(problem: Problem) -> bool:
    """Only because a table's index out of range is no fault where the bias hides the key."""
    return bool(problem.options.mask_mod and problem.options.mask_mod.tables)


def masks_differ_by_head(problem: Problem) -> bool:
    """If they do not, one block mask serves all heads."""
    function, bias = problem.options.mask_mod, problem.options.bias
    forms = (problem.options.mask, bias if block_mask_reads_bias(problem) else None)
    if function and any(
        function.nodes[argument].op == "h" for node in function.nodes for argument in node.arguments
    ):
        return True
    return any(form and form.strides[1] for form in forms)


def sizes_of(problem: Problem) -> Sizes:
    left, right = reach(problem)
    q_entries, heads, q_tokens, _ = problem.q.shape
    k_entries, _, k_tokens, _ = problem.k.shape
    keys = problem.keys if k_entries else 0
    return Sizes(
        problem.batch, heads, problem.group, problem.queries, keys,
        q_entries, q_tokens, k_entries, k_tokens, Wide(left), Wide(right), float(problem.scale),
        problem.listed_keys,
    )  # fmt: skip


def spec_of(problem: Problem, shape: Shape, fold: int) -> Spec:
    options, (left, right) = problem.options, reach(problem)
    v_scale, (head_block, tail_block) = options.v_scale, _head_blocks(problem)
    page_size = 0
    if problem.is_paged:
        page_size = _ONE_PAGE if options.block_table[1] == 1 else problem.k.shape[2]
    return Spec(
        block_q=shape.block_q,
        block_kv=shape.block_kv,
        head_size=problem.head_size,
        value_size=problem.value_size,
        head_block=head_block,
        tail_block=tail_block,
        value_block=block_for(problem.value_size),
        score_operands=score_operands(problem).name,
        value_operands=value_operands(problem).name,
        fold=fold,
        block_rows=fold if problem.is_indexed else shape.block_q,
        page_size=page_size,
        bounds_left=left < UNBOUNDED,
        bounds_right=right < UNBOUNDED,
        raw_scores=_has_raw_scores(problem),
        fused_exponent=_may_fuse_exponent(problem),
        mask_by_row=bool(options.mask and options.mask.strides[2]),
        bias_by_row=bool(options.bias and options.bias.strides[2]),
        k_scale_by_channel="k_scale" in problem.channel_scales,
        v_scale_by_channel="v_scale" in problem.channel_scales,
        v_scale_by_key=bool(
            v_scale and (v_scale.strides[2] or (problem.is_paged and v_scale.strides[0]))
        ),
    )


def _head_blocks(problem: Problem) -> tuple[int, int]:
    """MLA's 576 channels are multiplied as 512 and 64."""
    rest = problem.head_size - _WIDEST_BLOCK
    return (_WIDEST_BLOCK, block_for(rest)) if rest > 0 else (block_for(problem.head_size), 0)


def _adds_to_scores(problem: Problem) -> bool:
    return any(form.dtype.kind == "float" for form in problem.masks.values())


def _has_raw_scores(problem: Problem) -> bool:
    options = problem.options
    changes_scores = (
        options.softcap or options.alibi_slopes or options.score_mod or _adds_to_scores(problem)
        or options.q_scale or options.k_scale or (problem.training and options.sinks)
    )  # fmt: skip
    return not changes_scores and 1e-30 <= problem.scale <= 1e30


def _may_fuse_exponent(problem: Problem) -> bool:
    """What a user adds to scores is often huge, such as -1e9 for padding.

    Its gradient is also summed in the first pass, where a huge row must not turn to NaN.
    """
    options = problem.options
    learns_slopes = problem.training and options.alibi_slopes
    is_added_to = options.score_mod or _adds_to_scores(problem) or learns_slopes
    return has_narrow_weights(problem) and not is_added_to


def has_narrow_weights(problem: Problem) -> bool:
    """Rounded to 16 bits, they hide the errors of quicker arithmetic before them."""
    return value_operands(problem) != FLOAT32


def score_operands(problem: Problem) -> DType:
    """The scales of K's channels fold into q, which 16 bits would then round."""
    if "k_scale" in problem.channel_scales:
        return FLOAT32
    return _holding(problem.q.dtype, problem.k.dtype)


def value_operands(problem: Problem) -> DType:
    """Weights are rounded to this type, so it is never narrower than the result."""
    return _holding(problem.v.dtype, problem.out.dtype)


def _holding(*dtypes: DType) -> DType:
    """The narrowest type of matrix product that holds these. Both 16-bit types hold 8-bit ones."""
    wide = {dtype for dtype in dtypes if dtype.size > 1} or {FLOAT16}
    return wide.pop() if wide in ({FLOAT16}, {BFLOAT16}) else FLOAT32


def _lacks_matrix_instructions(problem: Problem, gpu: Gpu) -> bool:
    """Triton uses none before Ampere, and we use none for float32.

    A thread then holds whole rows of both operands, so only small tiles fit its registers.
    """
    is_old = gpu.platform == "cuda" and not gpu.is_nvidia_from(80)
    return is_old or FLOAT32 in (score_operands(problem), value_operands(problem))


def _is_rdna(gpu: Gpu) -> bool:
    """Its waves hold each operand twice, so it too needs small tiles."""
    return gpu.platform == "hip" and gpu.warp_size == 32


def forward_shape(problem: Problem, rows: int, gpu: Gpu) -> Shape:
    width = block_for(max(problem.head_size, problem.value_size))
    is_roomy = gpu.shared_bytes >= _ROOMY_SHARED_BYTES
    if _lacks_matrix_instructions(problem, gpu):
        shape = Shape(32, 32, 8, 2) if width <= 64 else Shape(16, 16, 8, 2)
    elif _is_rdna(gpu) and width <= 256:
        shape = Shape(128 if width <= 64 else 32, 32, 8, 1)
    elif width > 256:
        shape = Shape(32, 32, 8, 2) if is_roomy else Shape(16, 16, 4, 2)
    elif rows <= _MOST_DECODE_ROWS:
        shape = Shape(64, 64 if width <= 128 else 32, 4, 3 if gpu.platform == "cuda" else 2)
    elif gpu.architecture == 90:
        is_plain = problem.is_plain and not problem.options.mask and not problem.is_paged
        shape = _HOPPER["plain" if is_plain else "variant", max(width, 64)]
        shape = shape._replace(descriptors=shape.descriptors and not problem.is_paged)
    elif gpu.architecture == 100:
        shape = Shape(128, 64, 8, 3 if width <= 128 else 2, descriptors=not problem.is_paged)
    elif gpu.platform == "cuda":
        shape = Shape(128, 64, 8, 3 if is_roomy else 2) if width <= 128 else Shape(64, 32, 4, 2)
    else:
        shape = Shape(128, 64, 4, 1) if width <= 128 else Shape(64, 32, 4, 1)
    if gpu.platform == "cuda" and (problem.is_paged or problem.is_indexed):
        # Triton shares the stages between the page numbers and the tiles that wait for them.
        shape = shape._replace(stages=2 * shape.stages - 1)
    return shape._replace(block_q=min(shape.block_q, block_for(rows)))


def backward_shapes(problem: Problem, gpu: Gpu) -> tuple[Shape, Shape]:
    width = block_for(max(problem.head_size, problem.value_size))
    if _lacks_matrix_instructions(problem, gpu):
        block = 32 if width <= 64 else 16
        return Shape(block, 16, 8, 1), Shape(16, block, 8, 1)
    if gpu.architecture == 90:
        return _HOPPER["by queries", max(width, 64)], _HOPPER["by keys", max(width, 64)]
    if _is_rdna(gpu):
        return Shape(16, 16, 8, 1), Shape(16, 16, 8, 1)
    stages = 2 if gpu.platform == "cuda" else 1
    block, warps = (64, 4) if width <= 128 else (32, 8)
    return Shape(block, 32, warps, stages), Shape(32, block, warps, stages)


def with_tiles(shape: Shape, tiles: Tiles, problem: Problem, gpu: Gpu) -> Shape:
    """The caller's sizes, moved to powers of two, and halved until one stage fits."""
    block_q, block_kv = (
        planned if asked is None else min(block_for(asked), _LARGEST_BLOCK)
        for planned, asked in ((shape.block_q, tiles.block_q), (shape.block_kv, tiles.block_kv))
    )
    size = max(score_operands(problem).size, value_operands(problem).size)
    width = max(sum(_head_blocks(problem)), block_for(problem.value_size))
    while size * ((block_q + 2 * block_kv) * width + block_q * block_kv) > gpu.shared_bytes:
        if max(block_q, block_kv) == SMALLEST_BLOCK:
            break
        block_q, block_kv = (
            (block_q // 2, block_kv) if block_q > block_kv else (block_q, block_kv // 2)
        )
    return shape._replace(block_q=block_q, block_kv=block_kv)


def _splits(problem: Problem, grid: Grid, rows: int, gpu: Gpu) -> int:
    """Enough to give every multiprocessor work, if the blocks of queries alone do not."""
    wanted = gpu.multiprocessors * (_DECODE_PROGRAMS if rows <= _MOST_DECODE_ROWS else 1)
    left, right = reach(problem)
    keys = min(problem.listed_keys, left + right + problem.queries)
    programs = max(grid.lanes * grid.blocks, 1)
    return max(1, min(wanted // programs, keys // _FEWEST_KEYS_IN_A_SPLIT, MOST_SPLITS))


def block_for(size: int) -> int:
    return power_of_two(size, SMALLEST_BLOCK)
