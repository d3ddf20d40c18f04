"""Attention for one block of queries, in a framework's own operations, for it to differentiate.

Fused kernels give the results and the first derivatives. Any other derivative is a sum over blocks
of rows, each of which holds only its own scores. Nothing here reads a value, so JAX can trace it.

Whatever is hidden is replaced before it meets any arithmetic, since a zero gradient would not keep
a NaN out of a product. A key may be hidden from only some rows, so the matrix products take the
mask themselves, and their derivatives are such products again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from anyattn._call.adapters import Namespace
from anyattn._expr.evaluate import LARGEST_CAST
from anyattn._expr.nodes import FLOATS, NARROW, Function, Node
from anyattn._problem.dropout import row_key, score_hash
from anyattn._problem.options import OPTIONS, Arguments, Kind, names_of

BY_QUERY, BY_KEY, BY_SCORE = "query", "key", "score"
"""What the axes of an array are: `(B, H, Sq, ...)`, `(B, Hkv, Sk, ...)` or `(B, H, Sq, Sk)`."""
AXES = {
    **dict.fromkeys(("q", "q_scale", "out", "lse", *names_of(Kind.PER_HEAD)), BY_QUERY),
    **dict.fromkeys(("k", "v", "k_scale", "v_scale"), BY_KEY),
    **dict.fromkeys(names_of(Kind.SCORES), BY_SCORE),
}


def with_four_axes(name: str, array: Any, rank: int, layout: str) -> Any:
    """A view of one of the `AXES`. The rank and the layout are q's."""
    kind = OPTIONS[name].kind if name in OPTIONS else None
    if name == "lse" or kind == Kind.PER_HEAD:
        array = array[(..., None) if name == "lse" else (..., None, None)]
    array = array[(None,) * (4 - array.ndim)]
    is_swapped = layout == "bshd" and rank > 2 and kind in (Kind.TENSOR, Kind.SCALE, Kind.OUT)
    return array.swapaxes(1, 2) if is_swapped else array


Product = Callable[[bool, Any, Any, Any], Any]
"""`masked_product` as a framework's own operation, whose gradients are `gradient_of_product`."""


def masked_product(xp: Any, gives_scores: bool, visible: Any, a: Any, b: Any) -> Any:
    """`a @ b.mT` where that is `visible`, or else `a @ b` over the entries of `a` that are."""
    if gives_scores:
        return xp.where(visible, a @ b.mT, 0)
    is_finite = xp.isfinite(b)
    is_spoiled = (visible & ~is_finite.all(-1)[..., None, :]).any(-1)[..., None]
    return xp.where(is_spoiled, math.nan, xp.where(visible, a, 0) @ xp.where(is_finite, b, 0))


def gradient_of_product(
    product: Product, gives_scores: bool, visible: Any, grad: Any, *, a: Any = None, b: Any = None
) -> Any:
    """By the factor that is not given."""
    if a is None:
        return product(not gives_scores, visible, grad, b)
    scores, rows = (grad, a) if gives_scores else (a, grad)
    return product(False, visible.mT, scores.mT, rows)


class Positions(NamedTuple):
    """64-bit integers that broadcast to the block's scores."""

    b: Any
    h: Any
    q: Any
    kv: Any
    offset: Any
    queries: Any
    """The length of each row's sequence, as `keys` is."""
    keys: Any


@dataclass(frozen=True)
class DenseBlock:
    space: Namespace
    product: Product
    device: Any
    call: Arguments
    """Its arrays are cut to the block, with four axes and in the type of the sums, but for the
    functions' tables. Its numbers and flags may be arrays, and its seed is an int64 one."""
    at: Positions

    def attend(self) -> tuple[Any, Any]:
        """`(out, lse)`, with four axes. Only derivatives count, so an empty row's lse is 0."""
        xp, call = self.space.xp, self.call
        rows, keys = call.q.shape[:3], call.k.shape[2]
        visible = xp.broadcast_to(self._visible(), (*rows, keys))
        if call.score_mod:  # It hides a key by giving -inf.
            visible = self._scores(visible) != -math.inf
        scores = self._scores(visible)

        sink = xp.full_like(call.q[..., :1], -math.inf)
        if call.sinks is not None:
            sink = xp.where(self.at.q < self.at.queries, call.sinks, sink)
        row_max = xp.maximum(xp.amax(scores, 3)[..., None], sink) if keys else sink
        is_empty = row_max == -math.inf
        row_max = self.space.stop_gradient(xp.where(is_empty, 0, row_max))
        weights = xp.exp(scores - row_max)
        row_sum = xp.where(is_empty, 1, weights.sum(3)[..., None] + xp.exp(sink - row_max))
        if call.seed is not None:
            weights = self._dropped(weights)
        visible, weights = self._by_group(visible), self._by_group(weights)
        out = self.product(False, visible, weights, self._real("v", visible.any(2)))
        out = out.reshape(*rows, out.shape[3]) / row_sum
        return xp.where(is_empty, 0, out), row_max + xp.log(row_sum)

    def _scores(self, visible: Any) -> Any:
        call, by_group = self.call, self._by_group(visible)
        q, k = self._real("q", visible.any(3)), self._real("k", by_group.any(2))
        q = q * (q.shape[3] ** -0.5 if call.scale is None else call.scale)
        scores = self.product(True, by_group, self._by_group(q), k).reshape(visible.shape)
        return self.space.xp.where(visible, self._modified(scores), -math.inf)

    def _by_group(self, array: Any) -> Any:
        """The query heads that share a KV head are folded into rows."""
        (batch, heads, rows, size), kv_heads = array.shape, self.call.k.shape[1]
        return array.reshape(batch, kv_heads, heads // kv_heads * rows, size)

    def _visible(self) -> Any:
        call, at = self.call, self.at
        ahead, (left, right) = at.kv - (at.q + at.offset), call.window or (None, None)
        rules = [at.q < at.queries, at.kv >= 0, at.kv < at.keys, (ahead > 0) * call.causal == 0]
        rules += [gap <= side for gap, side in ((-ahead, left), (ahead, right)) if side is not None]
        for mask in self._masks():
            rules.append(mask if mask.dtype == self.space.xp.bool else mask != -math.inf)
        if call.mask_mod:
            rules.append(self._evaluate(call.mask_mod, None))
        return reduce(operator.and_, rules)

    def _masks(self) -> list[Any]:
        return [
            it for name in names_of(Kind.SCORES) if (it := getattr(self.call, name)) is not None
        ]

    def _real(self, name: str, is_used: Any) -> Any:
        where, scale = self.space.xp.where, getattr(self.call, f"{name}_scale")
        values, is_used = getattr(self.call, name), is_used[..., None]
        return values if scale is None else where(is_used, values, 0) * where(is_used, scale, 0)

    def _modified(self, scores: Any) -> Any:
        xp, cast, call, at = self.space.xp, self.space.cast, self.call, self.at
        if call.softcap is not None:
            scores = call.softcap * xp.tanh(scores / call.softcap)
        if call.alibi_slopes is not None:
            scores = scores - call.alibi_slopes * cast(abs(at.q + at.offset - at.kv), scores.dtype)
        for mask in self._masks():
            if mask.dtype != xp.bool:
                # Finite numbers never add up to the -inf that hides a key.
                total = scores + cast(mask, scores.dtype)
                scores = xp.where(total == -math.inf, xp.finfo(scores.dtype).min, total)
        if call.score_mod:
            scores = cast(self._evaluate(call.score_mod, scores), scores.dtype)
        return scores

    def _dropped(self, weights: Any) -> Any:
        """The pattern and the gain of `Dropout`, for a probability that may be traced."""
        xp, cast, at = self.space.xp, self.space.cast, self.at
        word = partial(_Word.of, xp, self.device)
        seed, b, h, i = map(_Word, (self.call.seed, at.b, at.h, at.q))
        key = row_key(seed, b, h, i, partial(word, xp.int64)).bits
        low, high, j = (_Word(cast(it, xp.int32)) for it in (key, key >> 32, at.kv))
        hashes = score_hash(low, high, j, partial(word, xp.int32)).bits
        chance = xp.asarray(self.call.dropout_p, dtype=xp.float64, device=self.device)
        threshold = xp.clip(xp.round(chance * 2.0**32), 0, 2.0**32 - 1) - 2.0**31
        gain = cast(xp.where(chance < 1, 1 / (1 - chance), 0), weights.dtype)
        return xp.where(hashes >= cast(threshold, xp.int32), weights * gain, 0)

    def _evaluate(self, function: Function, scores: Any) -> Any:
        xp, leaves = self.space.xp, self.at._asdict() | {"score": scores}
        kinds = {"bool": xp.bool, "int": xp.int64, "float": xp.float32, "double": xp.float64}
        values: list[Any] = []
        for node in function.expression.nodes:
            is_loose = node.kind == "float" and node.precision == "loose"
            dtype = self.call.q.dtype if is_loose else kinds[node.kind]
            arguments = [values[position] for position in node.arguments]
            if node.op in ("number", "literal"):
                number = function.numbers[node.slot] if node.op == "number" else node.slot
                value = xp.asarray(number, dtype=dtype, device=self.device)
            elif node.op == "lookup":
                value = self._look_up(function.tables[node.slot], arguments, dtype)
            else:
                value = self._compute(node, arguments, dtype) if arguments else leaves[node.op]
            values.append(self.space.cast(value, dtype))
        return values[function.expression.result]

    def _look_up(self, table: Any, indices: Sequence[Any], dtype: Any) -> Any:
        """The forward pass has refused any index that is out of range where it matters."""
        xp, cast = self.space.xp, self.space.cast
        if 0 in table.shape:
            return xp.zeros((), dtype=dtype, device=self.device)
        wrapped = (index % length for index, length in zip(indices, table.shape, strict=True))
        # JAX transposes a lookup later, when it may have no 64-bit integers.
        return cast(table, dtype)[tuple(cast(index, xp.int32) for index in wrapped)]

    def _compute(self, node: Node, arguments: list[Any], dtype: Any) -> Any:
        xp, cast, stop = self.space.xp, self.space.cast, self.space.stop_gradient
        op, x = node.op, arguments[0]
        if op in ("wrap", "narrow"):
            return cast(x, getattr(xp, NARROW[node.slot].name))
        if op == "cast" and node.kind == "int":
            return xp.clip(xp.nan_to_num(cast(stop(x), xp.float64)), -LARGEST_CAST, LARGEST_CAST)
        if op in ("cast", "detach"):
            return x if op == "cast" else stop(x)
        operation = _OPERATORS.get(op) or getattr(xp, op)
        if node.kind not in FLOATS:
            if op in ("floordiv", "mod"):  # As in NumPy, which gives 0 where PyTorch would raise.
                is_zero = arguments[1] == 0
                return xp.where(is_zero, 0, operation(x, xp.where(is_zero, 1, arguments[1])))
            return operation(*arguments)
        if op == "abs":  # With PyTorch's slope at 0, which the kernels have too.
            return x * stop(xp.sign(x))
        if op in ("floor", "round", "floordiv"):
            return operation(*map(stop, arguments))
        if op == "where" or node.precision != "exact":
            return self._unless_vertical(op, operation, arguments)
        return self._unless_vertical(op, operation, [cast(it, xp.float64) for it in arguments])

    def _unless_vertical(self, op: str, operation: Callable[..., Any], arguments: list[Any]) -> Any:
        """A step with no finite slope passes none on, so an unused branch cannot spoil the rest."""
        if op in ("add", "sub", "neg", "where", "minimum", "maximum"):
            return operation(*arguments)
        xp = self.space.xp
        plain = operation(*map(self.space.stop_gradient, arguments))
        is_smooth = reduce(operator.and_, map(xp.isfinite, (plain, *arguments)))
        if op in ("sqrt", "pow"):
            is_whole = op == "pow" and arguments[1] == xp.floor(arguments[1])
            is_smooth = is_smooth & ((arguments[0] != 0) | is_whole)
        smooth = operation(*(xp.where(is_smooth, it, 1) for it in arguments))
        return xp.where(is_smooth, smooth, plain)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "neg", "xor")},
    "div": operator.truediv,
    "pow": operator.pow,
    "power": operator.pow,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
"""PyTorch and JAX have a function of each other operation's own name."""


@dataclass(frozen=True)
class _Word:
    """Signed integers that shift in zeros, since PyTorch has little arithmetic on unsigned ones."""

    bits: Any
    number: int = 0
    """Of a constant."""

    @classmethod
    def of(cls, xp: Any, device: Any, dtype: Any, number: int) -> _Word:
        half = 1 << (xp.iinfo(dtype).bits - 1)
        signed = (number + half) % (2 * half) - half
        return cls(xp.asarray(signed, dtype=dtype, device=device), number)

    def __add__(self, other: _Word) -> _Word:
        return _Word(self.bits + other.bits)

    def __mul__(self, other: _Word) -> _Word:
        return _Word(self.bits * other.bits)

    def __xor__(self, other: _Word) -> _Word:
        return _Word(self.bits ^ other.bits)

    def __rshift__(self, other: _Word) -> _Word:
        kept = 8 * self.bits.dtype.itemsize - other.number
        return _Word((self.bits >> other.number) & ((1 << kept) - 1))
