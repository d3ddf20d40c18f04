"""A function for a call that is a part of its own, or that joins several of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from anyattn._expr.nodes import Expression, Function, Node


def shifted(function: Function, shifts: Mapping[str, int]) -> Function:
    """Adds a number to each of these leaves. The expression does not depend on the numbers."""
    return _rewritten(function, {leaf: ("add", shift) for leaf, shift in shifts.items()})


def for_joined_batches(function: Function, batch: int, stacked: Collection[int]) -> Function:
    """For batches of this size, end to end. The tables in `stacked` have a first axis for them."""
    return _rewritten(function, {"b": ("mod", batch)}, stacked)


def _rewritten(
    function: Function, steps: Mapping[str, tuple[str, int]], stacked: Collection[int] = ()
) -> Function:
    """Each leaf in `steps` meets its number in its operation, before anything else reads it."""
    old = function.expression
    # An unused offset must stay so, or the call would seem to depend on positions.
    used = {old.nodes[at].op for node in old.nodes for at in node.arguments}
    steps = {
        leaf: step for leaf, step in steps.items() if leaf in used or (leaf == "b" and stacked)
    }
    # Kernels take the numbers in the order of their nodes, so the new ones have the first slots.
    nodes = [Node("number", "int", slot=slot) for slot in range(len(steps))]
    numbers, example = dict(zip(steps, range(len(steps)), strict=True)), 0
    moved: list[int] = []

    def add(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    for node in old.nodes:
        arguments = tuple(moved[at] for at in node.arguments)
        if node.op == "lookup" and node.slot in stacked:
            arguments = (example, *arguments)
        slot = node.slot + len(steps) * (node.op == "number")
        position = add(node._replace(arguments=arguments, slot=slot))
        if node.op in steps:
            pair = (position, numbers[node.op])
            if node.op == "b" and stacked:
                example = add(Node("floordiv", "int", pair))
            position = add(Node(steps[node.op][0], "int", pair))
        moved.append(position)
    types = tuple(it._replace(rank=it.rank + (at in stacked)) for at, it in enumerate(old.tables))
    return function._replace(
        expression=Expression(tuple(nodes), moved[old.result], types),
        numbers=(*(number for _, number in steps.values()), *function.numbers),
    )
