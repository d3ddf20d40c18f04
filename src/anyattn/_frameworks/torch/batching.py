"""A pass under `torch.vmap`: the examples become the entries of one batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anyattn._core.errors import UnsupportedError
from anyattn._expr.rewrite import for_joined_batches
from anyattn._frameworks.torch import operands, tensors
from anyattn._frameworks.torch.passes import Named, Pass, base_of
from anyattn._problem.options import Kind, names_of
from anyattn._problem.shapes import RANKS_WITH_BATCH

Results = tuple[Tensor | None, ...]
Run = Callable[[Pass, Named], Results]

_NEVER_BROADCAST = (*names_of(Kind.TENSOR), "out", "lse", "stats")


def mapped(run: Run, work: Pass, given: Named, axes: Sequence[int | None], size: int) -> Results:
    """The results, with the examples along their first axis."""
    own = {name: at for name, at in zip(given, axes, strict=True) if at is not None}
    stacks = {
        name: x.movedim(own[name], 0) if name in own else x.expand(size, *x.shape)
        for name, x in given.items()
    }
    # Each example has its own of these, or gets a gradient of its own for them.
    apart = {*map(base_of, (*own, *work.wanted)), *_NEVER_BROADCAST}
    batch = stacks["q"].shape[1] if stacks["q"].dim() == 5 else 1
    if all(_joins(work, name, stacks, batch, apart, name in own) for name in given):
        return _as_one_batch(run, work, given, stacks, batch, apart)
    if not size:
        raise UnsupportedError("this call runs once for each example of vmap, and there is none")
    results = [run(work, {name: x[at] for name, x in stacks.items()}) for at in range(size)]
    return tuple(None if it[0] is None else torch.stack(it) for it in zip(*results, strict=True))


def _joins(work: Pass, name: str, stacks: Named, batch: int, apart: set[str], is_own: bool) -> bool:
    """Not a seed, offsets or pages, and no shape that the call itself would refuse."""
    base, stack = base_of(name), stacks[name]
    if base in work.tables:
        return True
    if base not in RANKS_WITH_BATCH or stack.dim() > RANKS_WITH_BATCH[base] + 1:
        return False
    _, entries, *rest = _padded(name, stack).shape
    if base in names_of(Kind.TENSOR):
        return entries == batch and stack.dim() == stacks["q"].dim() > 2
    if base in names_of(Kind.SCORES) and batch > 1 and min(rest[1:]) > 1:
        # A mask of all the scores is never copied.
        return is_own if entries == batch else entries == 1 and base not in apart
    return entries in (1, batch)


def _padded(name: str, stack: Tensor) -> Tensor:
    return stack[(slice(None), *(None,) * (RANKS_WITH_BATCH[base_of(name)] + 1 - stack.dim()))]


def _as_one_batch(
    run: Run, work: Pass, given: Named, stacks: Named, batch: int, apart: set[str]
) -> Results:
    size, joined, settings = len(stacks["q"]), dict(given), dict(work.settings)
    for name, stack in stacks.items():
        if base_of(name) in work.tables:
            joined[name] = stack if base_of(name) in apart else given[name]
        elif (padded := _padded(name, stack)).shape[1] != 1 or base_of(name) in apart:
            joined[name] = padded.expand(size, batch, *padded.shape[2:]).flatten(0, 1)
    if stacks["q"].dim() == 3:  # An example is `(S, D)` in either layout.
        settings["layout"] = "bhsd"
    if settings.get("functions"):
        settings["functions"] = _joined_functions(work, given, batch, apart)
    examples = {name: x.new_empty(x.shape[1:], device="meta") for name, x in stacks.items()}

    def parted(name: str, result: Tensor) -> Tensor:
        if base_of(name) in work.tables:
            return result
        shape, result = work.shape_of(name, examples), torch.unflatten(result, 0, (size, batch))
        if batch != 1 and (len(shape) < result.dim() - 1 or shape[0] != batch):
            result = result.sum(1)  # The gradient of an array that the entries share.
        return result.reshape(size, *shape)

    results = zip(work.wanted, run(replace(work, settings=settings), joined), strict=True)
    return tuple(None if result is None else parted(name, result) for name, result in results)


def _joined_functions(work: Pass, given: Named, batch: int, apart: set[str]) -> str:
    """They still see the `b` of their own example, and its own tables."""
    tables, names = [given[name] for name in work.tables], iter(work.tables)
    functions = operands.decode_functions(work.settings["functions"], tables, tensors.described)
    for name, function in functions.items():
        stacked = [slot for slot, _ in enumerate(function.tables) if next(names) in apart]
        functions[name] = for_joined_batches(function, max(batch, 1), stacked)
    return f"[{', '.join(map(operands.text_of, functions.values()))}]"
