"""Decides how precisely each floating step must be computed.

Where floats decide something, as in a comparison, a bucket or a rounding, the last bit counts.
Where they only add to the score, the score's own precision is enough, and float64 that NumPy made
of a position would cost time for nothing.
"""

from __future__ import annotations

from anyattn._expr.nodes import FLOATS, SMOOTH, Kind, Node, Precision

_ROUGH, _TYPED, _EXACT = range(3)
_JUMPS = ("floor", "round", "mod", "floordiv", "narrow")
_SUMS = ("add", "sub", "less", "less_equal", "equal")
_CONVERSIONS = ("cast", "narrow")
_KEEP_RELATIVE_ERROR = (
    "number", "lookup", "cast", "detach", "neg", "abs", "where", "minimum", "maximum"
)  # fmt: skip


def settle(nodes: tuple[Node, ...], result: int, scores: Kind) -> tuple[tuple[Node, ...], int]:
    """The nodes with their final kinds and precisions, and the result's new position."""
    varies: list[bool] = []
    for node in nodes:
        varies.append(node.op == "score" or any(varies[at] for at in node.arguments))
    needs = _needs(nodes, varies, scores)
    settled: dict[Node, int] = {}
    places: list[int] = []
    kinds: list[Kind] = []

    def add(node: Node) -> int:
        return settled.setdefault(node, len(settled))

    def as_kind(position: int, kind: Kind, precision: Precision) -> int:
        if kinds[position] == kind or kinds[position] not in FLOATS:
            return places[position]
        return add(Node("cast", kind, (places[position],), 0, precision))

    for node, need, follows_score in zip(nodes, needs, varies, strict=True):
        own = _floats_of(node, nodes)
        if own is None:
            arguments = tuple(places[at] for at in node.arguments)
            places.append(add(Node(node.op, node.kind, arguments, node.slot)))
            kinds.append(node.kind)
            continue
        floats = scores if need == _ROUGH else own
        is_loose = need == _ROUGH or (own == "double" and node.precision == "loose")
        is_loose |= floats == scores and (follows_score or node.op == "number")
        precision: Precision = "exact" if need == _EXACT else "loose" if is_loose else "typed"
        kind = floats if node.kind in FLOATS else node.kind
        if node.op == "cast" and kinds[node.arguments[0]] == kind:
            places.append(places[node.arguments[0]])
        else:
            arguments = tuple(
                places[at] if node.op in _CONVERSIONS else as_kind(at, floats, precision)
                for at in node.arguments
            )
            places.append(add(Node(node.op, kind, arguments, node.slot, precision)))
        kinds.append(kind)
    final = as_kind(result, scores, "loose")
    return tuple(settled), final


def _floats_of(node: Node, nodes: tuple[Node, ...]) -> Kind | None:
    """The kind of float that a step makes, or else reads."""
    kinds = (node.kind, *(nodes[at].kind for at in node.arguments))
    return next((kind for kind in kinds if kind in FLOATS), None)


def _needs(nodes: tuple[Node, ...], varies: list[bool], scores: Kind) -> list[int]:
    """From the result backward. What depends on the score has no last bit to keep."""

    def is_float64_data(node: Node) -> bool:
        if node.op == "cast":
            source = nodes[node.arguments[0]]
            return source.kind == "int" and source.precision == node.precision == "typed"
        return node.precision == "typed"

    # The score with no float64 data added, which later data might cancel.
    is_score: list[bool] = []
    for node, follows_score in zip(nodes, varies, strict=True):
        adds_data = (node.kind == "double" and node.op in _SUMS) and any(
            is_float64_data(nodes[at]) for at in node.arguments if not varies[at]
        )
        sources = all(is_score[at] for at in node.arguments if varies[at])
        is_score.append(follows_score and sources and not adds_data)

    def forgives(node: Node) -> bool:
        """Whether float32 would give a float64 step as accurately as the score is known."""
        meets_score = any(is_score[at] for at in node.arguments)
        if node.op in ("mul", "div"):  # Two float64 factors may each be beyond float32's range.
            return meets_score or any(nodes[at].op == "cast" for at in node.arguments)
        return meets_score if node.op in (*_SUMS, "tanh") else node.op in _KEEP_RELATIVE_ERROR

    needs = [_ROUGH] * len(nodes)
    for position, node in reversed(list(enumerate(nodes))):
        own, need = _floats_of(node, nodes), needs[position]
        jumps = node.op in _JUMPS or (node.kind not in FLOATS and node.slot != SMOOTH)
        if own and jumps and not varies[position]:
            need = _EXACT
        elif own and need == _ROUGH:
            narrows = own == "double" and scores == "float"
            if node.precision == "loose":
                need = _TYPED if narrows and node.op in ("sin", "cos") else _ROUGH
            else:
                need = (
                    _ROUGH if own == scores == "double" or (narrows and forgives(node)) else _TYPED
                )
        needs[position] = need
        for at in node.arguments:
            if need == _EXACT or (own and nodes[at].kind in FLOATS):
                needs[at] = max(needs[at], need)
    return needs
