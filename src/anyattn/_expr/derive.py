"""The derivatives of a score expression, by the score and by the elements of its tables."""

from __future__ import annotations

from functools import lru_cache

from anyattn._expr.nodes import FLOATS, Expression, Kind, Node

_MAY_BE_VERTICAL = ("div", "log", "sqrt", "pow", "power", "exp", "exp2", "expm1", "log2", "log10")
_FLAT = ("floor", "round", "floordiv", "detach")


@lru_cache(maxsize=256)
def derive(expression: Expression) -> Expression:
    """The same nodes and more, with the derivative for a result. It captures the same values.

    Slopes travel forward with the values, so a branch of `where` that is not taken cannot turn
    the result into NaN. At kinks they are PyTorch's.
    """
    chain = _Chain(expression)
    result = chain.or_zero(chain.slope_by([node.op for node in expression.nodes].index("score")))
    return Expression(tuple(chain.nodes), result, expression.tables)


@lru_cache(maxsize=256)
def derive_by_tables(
    expression: Expression, slots: tuple[int, ...]
) -> tuple[Expression, dict[int, int]]:
    """The same nodes and more, and for each lookup in these tables the position of its slope.

    A lookup whose slope is zero everywhere is left out.
    """
    chain, slopes = _Chain(expression), {}
    for position, node in enumerate(expression.nodes):
        is_wanted = node.op == "lookup" and node.slot in slots
        if is_wanted and (slope := chain.slope_by(position)) is not None:
            slopes[position] = slope
    return Expression(tuple(chain.nodes), expression.result, expression.tables), slopes


class _Chain:
    """Values are positions of nodes, and a slope of None is zero everywhere."""

    def __init__(self, expression: Expression) -> None:
        self._expression, self.nodes = expression, list(expression.nodes)
        self.slopes: list[int | None] = []
        self.kind: Kind = "float"
        """That of the step in hand, and so of its slope."""
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def slope_by(self, source: int) -> int | None:
        """The result's derivative by the step at that position."""
        nodes, result = self._expression.nodes, self._expression.result
        self.kind = nodes[source].kind
        self.slopes = [*[None] * source, self._literal(1)]
        for position, node in enumerate(nodes[source + 1 :], source + 1):
            self.slopes.append(self._slope_of(position, node) if node.kind in FLOATS else None)
        self.kind = nodes[result].kind
        return self.slopes[result]

    def _slope_of(self, result: int, node: Node) -> int | None:
        self.kind = node.kind
        slopes = [self.slopes[position] for position in node.arguments]
        if node.op in _FLAT or all(slope is None for slope in slopes):
            return None
        if node.op in ("cast", "narrow"):  # As in the frameworks, rounding passes a slope on.
            slope = self.or_zero(slopes[0])
            return slope if self.nodes[slope].kind == node.kind else self._op("cast", slope)
        if node.op == "where":
            return self._op("where", node.arguments[0], *map(self.or_zero, slopes[1:]))
        if node.op in ("minimum", "maximum"):
            return self._slope_of_extreme(node, *map(self.or_zero, slopes))
        terms = [
            self._chained(node, self._partial(node, result, index), slope)
            for index, slope in enumerate(slopes)
            if slope is not None
        ]
        return terms[0] if len(terms) == 1 else self._op("add", *terms)

    def or_zero(self, slope: int | None) -> int:
        return self._literal(0) if slope is None else slope

    def _chained(self, node: Node, partial: int, slope: int) -> int:
        """What is flat stays flat even where the next step is vertical, as in sqrt(relu(x))."""
        one = self._literal(1)
        if one in (partial, slope):
            return slope if partial == one else partial
        product = self._op("mul", partial, slope)
        return self._unless_zero(slope, product) if node.op in _MAY_BE_VERTICAL else product

    def _partial(self, node: Node, result: int, index: int) -> int:
        """The derivative of one operation by its argument number `index`."""
        op, one = self._op, self._literal(1)
        x, y = node.arguments[0], node.arguments[-1]
        match node.op, index:
            case ("add", _) | ("sub" | "mod", 0):
                return one
            case ("sub", 1) | ("neg", 0):
                return self._literal(-1)
            case "mul", _:
                return node.arguments[1 - index]
            case "div", 0:
                return op("div", one, y)
            case "div", 1:
                return op("neg", op("div", result, y))
            case "mod", 1:
                return op("neg", op("floordiv", x, y))
            case "abs", 0:
                zero = self._literal(0)
                return op("sub", op("cast", self._less(zero, x)), op("cast", self._less(x, zero)))
            case "exp", 0:
                return result
            case "exp2", 0:
                return op("mul", result, op("log", self._literal(2)))
            case "expm1", 0:
                return op("add", result, one)
            case "log", 0:
                return op("div", one, x)
            case "log2" | "log10", 0:
                return op("div", one, op("mul", x, op("log", self._literal(int(node.op[3:])))))
            case "tanh", 0:
                return op("sub", one, op("mul", result, result))
            case "sqrt", 0:
                return op("div", one, op("add", result, result))
            case "sin", 0:
                return op("cos", x)
            case "cos", 0:
                return op("neg", op("sin", x))
            case "pow", 0:
                return self._unless_zero(y, op("mul", y, op("pow", x, op("sub", y, one))))
            case "pow", 1:
                return self._unless_zero(x, op("mul", result, op("log", x)))
            case "power", 0:
                lower = op("sub", y, self._literal(1, "int"), kind="int")
                exponent = op("cast", y)
                return self._unless_zero(exponent, op("mul", exponent, op("power", x, lower)))
        raise AssertionError(f"no derivative for {node.op}")

    def _slope_of_extreme(self, node: Node, first: int, second: int) -> int:
        x, y = node.arguments if node.op == "minimum" else node.arguments[::-1]
        tied = self._op("div", self._op("add", first, second), self._literal(2))
        return self._op(
            "where", self._less(x, y), first, self._op("where", self._less(y, x), second, tied)
        )

    def _unless_zero(self, value: int, otherwise: int) -> int:
        zero = self._literal(0)
        return self._op("where", self._op("equal", value, zero, kind="bool"), zero, otherwise)

    def _less(self, x: int, y: int) -> int:
        return self._op("less", x, y, kind="bool")

    def _literal(self, value: int, kind: Kind | None = None) -> int:
        return self._add(Node("literal", kind or self.kind, slot=value))

    def _op(self, op: str, *arguments: int, kind: Kind | None = None) -> int:
        return self._add(Node(op, kind or self.kind, arguments))

    def _add(self, node: Node) -> int:
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position
