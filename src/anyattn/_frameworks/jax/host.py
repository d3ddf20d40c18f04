"""The two passes, on NumPy views of the buffers that JAX gives them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyattn._call import training
from anyattn._call.parsing import borrow
from anyattn._frameworks.jax.recipe import Operands, Recipe
from anyattn._problem.options import FUNCTIONS, Kind, names_of

Axes = tuple[int | None, ...]
"""The axis of each operand that one `vmap` runs along. In the results it is the first."""

_RANKS_WITH_BATCH = {
    **dict.fromkeys(names_of(Kind.TENSOR, Kind.SCORES, Kind.SCALE), 4),
    **dict.fromkeys(("out", "grad_out", "stats"), 4),
    **dict.fromkeys(("lse", "grad_lse"), 3),
    **dict.fromkeys(names_of(Kind.PER_HEAD), 2),
    **dict.fromkeys(names_of(Kind.PER_BATCH), 1),
}


@dataclass(frozen=True)
class Pass:
    recipe: Recipe

    def run(self, arrays: Operands, results: Operands) -> None:
        raise NotImplementedError

    def run_mapped(self, arrays: Operands, results: Operands, maps: tuple[Axes, ...]) -> None:
        """Runs under nested `vmap`s, outermost first. What is not mapped is shared, not copied."""
        if not maps:
            return self.run(arrays, results)
        size = len(next(iter(results.values())))
        axes = dict(zip(arrays, maps[0], strict=True))
        mapped = {n: np.moveaxis(arrays[n], at, 0) for n, at in axes.items() if at is not None}
        if len(maps) == 1 and size and self._has_free_batch(arrays, mapped):
            shared = {n: x[None] for n, x in arrays.items() if n in _RANKS_WITH_BATCH}
            return self.run(arrays | _as_batch(shared | mapped, size), _as_batch(results, size))
        for index in range(size):
            self.run_mapped(arrays | _entry(mapped, index), _entry(results, index), maps[1:])

    def _has_free_batch(self, arrays: Operands, mapped: Operands) -> bool:
        """Whether the calls can be the entries of one batch, which runs faster than a loop."""
        options = self.recipe.options
        shape = mapped["q"].shape[1:] if "q" in mapped else arrays["q"].shape
        has_dropout = options.seed is not None or "seed" in arrays
        # These would notice their place in the batch.
        is_ragged = "block_table" in arrays or "cu_seqlens_k" in arrays
        if is_ragged or has_dropout or any(getattr(options, name) for name in FUNCTIONS):
            return False
        is_one_entry = shape[:-3] in ((), (1,)) and (len(shape) > 2 or options.layout == "bhsd")
        return is_one_entry and mapped.keys() <= _RANKS_WITH_BATCH.keys()


class Forward(Pass):
    def run(self, arrays: Operands, results: Operands) -> None:
        results = _with_float_stats(results)
        call = self.recipe.prepare(arrays, training="stats" in results)
        into = {name: borrow(name, result) for name, result in results.items()}
        call.plan.run(call.inputs, into["out"], into.get("lse"), into.get("stats"))


class Backward(Pass):
    def run(self, arrays: Operands, results: Operands) -> None:
        for gradient in results.values():
            gradient.fill(0)
        arrays = _with_float_stats(arrays)
        training.backward(
            self.recipe.as_call(arrays),
            **{name: arrays.get(name) for name in ("out", "stats", "grad_out", "grad_lse")},
            wanted=results.keys() - {"q", "k", "v"},
            into=results,
        )  # fmt: skip


def _with_float_stats(arrays: Operands) -> Operands:
    """JAX holds the stats as integers."""
    bits = arrays.get("stats")
    return arrays if bits is None else arrays | {"stats": bits.view(f"f{bits.itemsize}")}


def _entry(arrays: Operands, index: int) -> Operands:
    return {name: array[index, ...] for name, array in arrays.items()}


def _as_batch(arrays: Operands, size: int) -> Operands:
    """Views in which the first axis takes the place of a batch axis that is absent or 1 long."""
    views = {}
    for name, array in arrays.items():
        missing = _RANKS_WITH_BATCH[name] + 1 - array.ndim
        view = array[(slice(None), *(None,) * missing)][:, 0]
        views[name] = view if len(view) == size else np.broadcast_to(view, (size, *view.shape[1:]))
    return views
