"""Dense float64 attention for PyTorch's autograd to differentiate, and checks against it.

It uses no code of the package, except to learn which scores a seed drops.
"""

import itertools
import math

import numpy as np
from optional import require
from support import (
    at_positions,
    keys_ahead,
    placing_of,
    query_positions,
    rows_in_use,
    visible_keys,
    with_offset,
)

import anyattn

torch = require("torch")

DIFFERENTIABLE = ("q", "k", "v", "mask", "bias", "sinks", "alibi_slopes", "scale", "table")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}

_WITHOUT_MEANING = ("out_dtype", "backend", "tiles")
_PROBE_WIDTH = 64


def qkv(queries, keys, *, batch=1, heads=1, kv_heads=None, size=8, value_size=None, dtype=None):
    """Unit normal leaves that require gradients, shaped `(B, H, S, D)`."""
    kv_shape = (batch, heads if kv_heads is None else kv_heads, keys)
    shapes = ((batch, heads, queries, size), (*kv_shape, size), (*kv_shape, value_size or size))
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def learned(*shape, dtype=None, hidden=0.0):
    """A unit normal leaf, of which a share is `-inf`."""
    values = torch.randn(shape, dtype=dtype).masked_fill(torch.rand(shape) < hidden, -math.inf)
    return values.requires_grad_()


def kept(shape, dropout_p, seed, backend="reference", **options):
    """Which of `(B, H, Sq, Sk)` scores survive, read off with one-hot values."""
    *rows, keys = shape
    q, k = torch.zeros(*rows, 8), torch.zeros(*rows[:2], keys, 8)
    options |= {"dropout_p": dropout_p, "seed": seed, "backend": backend}
    columns = [torch.zeros(*rows, 0)]
    for first in range(0, keys, _PROBE_WIDTH):
        v = (torch.arange(keys)[:, None] == first + torch.arange(_PROBE_WIDTH)).float()
        columns.append(anyattn.attention(q, k, v.expand(*rows[:2], -1, -1), **options))
    return torch.cat(columns, 3)[..., :keys] != 0


def exact_attention(q, k, v, *, layout="bhsd", q_scale=1, k_scale=1, v_scale=1, **options):
    """`(out, lse)` for tensors of any rank and layout."""
    rank = q.ndim
    swap = layout == "bshd" and rank > 2
    real = (q * q_scale, k * k_scale, v * v_scale)
    q, k, v = ((x.transpose(-2, -3) if swap else x)[(None,) * (4 - rank)] for x in real)
    out, lse = (x[(0,) * (4 - rank)] for x in _exact_bhsd(q, k, v, **options))
    return out.transpose(-2, -3) if swap else out, lse


def _exact_bhsd(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    bias=None,
    mask=None,
    score_mod=None,
    mask_mod=None,
    sinks=None,
    dropout_p=0.0,
    seed=None,
    keep=None,
    entry=0,
    **positions,
):
    """`entry` and `keep` are for one sequence of a packed batch: its number and its dropout."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    shape = (*q.shape[:3], k.shape[2])
    b, h, i, j = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    visible = torch.from_numpy(visible_keys(shape, **positions))
    p = torch.from_numpy(query_positions(shape, **placing_of(positions))).expand(shape)
    in_use = torch.from_numpy(rows_in_use(shape, positions.get("q_lengths")))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        ahead = keys_ahead(shape, **placing_of(positions))
        scores = scores - alibi_slopes.double()[..., None, None] * torch.from_numpy(np.abs(ahead))
    for added in (bias, mask):
        if added is not None and added.dtype == torch.bool:
            visible &= added
        elif added is not None:
            visible &= added != -math.inf
            scores = scores + torch.where(added == -math.inf, 0, added)
    if mask_mod is not None:
        visible &= at_positions(mask_mod, p)(b + entry, h, i, j)
    if score_mod is not None:
        scores = at_positions(score_mod, p)(scores, b + entry, h, i, j) + 0 * scores
    scores = torch.where(visible, scores, -math.inf)
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[..., None, None]
    scores = torch.cat([scores, torch.where(in_use, sink, -math.inf).expand(*shape[:3], 1)], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = torch.where(empty, 0, scores)
    weights = torch.where(empty, 0, scores.softmax(3))[..., :-1]
    if dropout_p:
        keep = kept(shape, dropout_p, seed) if keep is None else keep
        weights = weights * keep / (1 - dropout_p or 1)
    return weights @ v, torch.where(empty[..., 0], -math.inf, scores.logsumexp(3))


def exact_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    spans = [list(itertools.pairwise(map(int, each))) for each in (cu_seqlens_q, cu_seqlens_k)]
    longest = [max(end - start for start, end in each) for each in spans]
    batch, heads = len(spans[0]), q.shape[1]
    if options.get("dropout_p"):
        options["keep"] = kept((batch, heads, *longest), options["dropout_p"], options["seed"])
    results = []
    for entry, (rows, keys) in enumerate(zip(*spans, strict=True)):
        part = q[slice(*rows)], k[slice(*keys)], v[slice(*keys)]
        own = options | {"entry": entry}
        for name, span in (("q_scale", rows), ("k_scale", keys), ("v_scale", keys)):
            if np.ndim(options.get(name)) == 3:
                own[name] = options[name][slice(*span)]
        for name in {"mask", "bias", "keep"} & options.keys():
            whole = options[name][(None,) * (4 - options[name].ndim)].expand(batch, -1, -1, -1)
            own[name] = whole[entry, :, : len(part[0]), : len(part[1])]
        for name in {"kv_lengths", "q_lengths", "q_offset"} & options.keys():
            own[name] = options[name][entry]
        results.append(exact_attention(*part, layout="bshd", **own))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def leaves_of(call):
    tensors = {name: call.get(name) for name in DIFFERENTIABLE}
    return {name: x for name, x in tensors.items() if getattr(x, "requires_grad", False)}


def gradients(results, call, upstream=None):
    """By name. With no `upstream`, the same random ones for every call of these shapes."""
    results = results if isinstance(results, tuple) else (results,)
    leaves = leaves_of(call)
    upstream = upstream or upstream_for(results)
    computed = torch.autograd.grad(results, list(leaves.values()), upstream)
    return dict(zip(leaves, computed, strict=True))


def upstream_for(results):
    """Exact in every floating dtype."""
    generator = torch.Generator().manual_seed(1)
    drawn = (torch.randn(x.shape, generator=generator) for x in results)
    return [((x * 32).round() / 32).to(like.dtype) for x, like in zip(drawn, results, strict=True)]


def with_table(call):
    """In a call with a `table`, `score_mod` makes the function from that."""
    if "table" not in call:
        return call
    others = {name: x for name, x in call.items() if name != "table"}
    return others | {"score_mod": call["score_mod"](call["table"])}


def assert_gradients(q, k, v, *, slack=1, return_lse=True, **options):
    """Checks a dense call, or a packed one if it has `cu_seqlens_q`. Returns the gradients."""
    call = {"q": q, "k": k, "v": v, **options}
    is_packed = "cu_seqlens_q" in options
    function = anyattn.varlen_attention if is_packed else anyattn.attention
    is_heads_last = options.get("layout") == "bshd" and q.ndim > 2
    queries = np.diff(options["cu_seqlens_q"]) if is_packed else q.shape[-2 - is_heads_last]
    results = function(**with_table(with_offset(call, queries)), return_lse=return_lse)
    results = results if return_lse else (results,)
    wide = {name: x for name, x in call.items() if name not in _WITHOUT_MEANING and x is not None}
    for name in {*DIFFERENTIABLE} & wide.keys():
        if torch.is_tensor(wide[name]) and wide[name].is_floating_point():
            wide[name] = wide[name].detach().double().requires_grad_(wide[name].requires_grad)
    exact = (exact_varlen if is_packed else exact_attention)(**with_table(wide))[: len(results)]

    # The backward pass reads the rounded result, so its type bounds every gradient's accuracy.
    least = max(TOLERANCES[q.dtype], TOLERANCES[results[0].dtype])
    # Where an exact gradient cancels to zero, its terms' rounding errors are left.
    floor = 0.5 * math.sqrt(q.shape[:-1].numel())
    ours = gradients(results, call)
    actual = dict(zip(("out", "lse"), results, strict=False)) | ours
    expected = dict(zip(("out", "lse"), exact, strict=False)) | gradients(exact, wide)
    floors = dict.fromkeys(actual, floor) | {"table": 2 * floor}  # Its terms hold a score too.
    if "scale" in ours:  # Its terms are q times q's gradient, over the scale.
        floors["scale"] += float((wide["q"] * expected["q"] / wide["scale"]).detach().norm())
    if "alibi_slopes" in ours and q.itemsize == 2:  # It multiplies the rounding by the distance.
        floors["alibi_slopes"] *= max(k.shape[:-1])
    for name, value in actual.items():
        tolerance = slack * max(least, TOLERANCES[value.dtype])
        assert_near(name, value, expected[name], tolerance, floors[name])
    return ours


def assert_near(name, actual, exact, tolerance, floor=0.0):
    actual, exact = actual.detach().double(), exact.detach()
    assert actual.shape == exact.shape, name
    finite = exact.isfinite()
    assert torch.equal(actual[~finite], exact[~finite]), f"{name} should be infinite"
    error = float((actual - exact)[finite].norm())
    allowed = tolerance * max(float(exact[finite].norm()), floor)
    assert error <= allowed, f"{name} is off by {error:.3g}, at most {allowed:.3g} allowed"


def assert_same(first, second):
    """Two sets of named tensors have equal values, and none is NaN."""
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
