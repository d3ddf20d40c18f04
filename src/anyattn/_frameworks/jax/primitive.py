"""One JAX primitive, which runs a pass on XLA's own buffers.

It calls back into Python and not straight into a kernel, so that lengths, offsets and page numbers
get the checks of any other call, and a plan may depend on them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from anyattn._call import tangents, training
from anyattn._call.parsing import borrow
from anyattn._call.preparing import prepare_call
from anyattn._core.dtypes import dtype_of
from anyattn._frameworks import dlpack_arrays
from anyattn._frameworks.jax.arrays import mapped_size, not_on_cpu
from anyattn._frameworks.jax.operands import Operands, Recipe
from anyattn._problem.options import Arguments, Kind, names_of
from anyattn._problem.shapes import RANKS_WITH_BATCH

Pass = Callable[[Arguments, Operands, Operands], None]
"""Takes a call, all the operands and the results, as NumPy views of JAX's buffers."""
Axes = tuple[int | None, ...]
"""The axis of each operand that one `vmap` runs along. In the results it is the first."""

_KNOW_THEIR_ENTRY = names_of(Kind.OFFSETS, Kind.PAGE_TABLE, Kind.SEED, Kind.FUNCTION)


def run(work: Pass, recipe: Recipe, operands: Operands, forms: dict[str, Any]) -> Operands:
    task = _Task(work, recipe, tuple(operands), tuple(forms), tuple(forms.values()))
    return dict(zip(forms, _PRIMITIVE.bind(*operands.values(), task=task), strict=True))


def forward(arguments: Arguments, arrays: Operands, results: Operands) -> None:
    if "stats" in results:
        training.forward(arguments, (results["out"], results["lse"], _floats(results["stats"])))
    else:
        call, into = prepare_call(arguments), {n: borrow(n, x) for n, x in results.items()}
        call.plan.run(call.inputs, into["out"], into.get("lse"))


def backward(arguments: Arguments, arrays: Operands, results: Operands) -> None:
    for gradient in results.values():
        gradient.fill(0)
    training.backward(
        arguments,
        out=arrays["out"],
        stats=_floats(arrays["stats"]),
        grad_out=arrays["grad_out"],
        grad_lse=arrays.get("grad_lse"),
        wanted=results.keys() - names_of(Kind.TENSOR),
        into=results,
    )


def jvp(arguments: Arguments, arrays: Operands, results: Operands) -> None:
    for tangent in results.values():
        tangent.fill(0)
    moves = {name: arrays[f"grad_{name}"] for name in "qkv" if f"grad_{name}" in arrays}
    tangents.jvp(arguments, moves, results)


def _floats(stats: Any) -> Any:
    """JAX holds the stats as integers."""
    return stats.view(f"f{stats.itemsize}")


class _Task(NamedTuple):
    work: Pass
    recipe: Recipe
    operands: tuple[str, ...]
    results: tuple[str, ...]
    forms: tuple[tuple[tuple[int, ...], Any], ...]
    """Each result's shape and dtype."""
    maps: tuple[Axes, ...] = ()

    def __repr__(self) -> str:
        return f"({', '.join(self.operands)}) -> ({', '.join(self.results)})"

    def run(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self._run_mapped(
            dict(zip(self.operands, map(np.asarray, operands), strict=True)),
            dict(zip(self.results, map(np.asarray, results), strict=True)),
            self.maps,
        )

    def _run_mapped(self, arrays: Operands, results: Operands, maps: tuple[Axes, ...]) -> None:
        """Runs under nested `vmap`s, outermost first. What is not mapped is shared, not copied."""
        if not maps:
            return self.work(self.recipe.as_call(arrays), arrays, results)
        size = len(next(iter(results.values())))
        axes = dict(zip(arrays, maps[0], strict=True))
        mapped = {n: np.moveaxis(arrays[n], at, 0) for n, at in axes.items() if at is not None}
        if len(maps) == 1 and size and self._has_free_batch(arrays, mapped):
            shared = {n: x[None] for n, x in arrays.items() if n in RANKS_WITH_BATCH}
            batched = arrays | _as_batch(shared | mapped, size)
            return self._run_mapped(batched, _as_batch(results, size), ())
        for index in range(size):
            self._run_mapped(arrays | _entry(mapped, index), _entry(results, index), maps[1:])

    def _has_free_batch(self, arrays: Operands, mapped: Operands) -> bool:
        """Whether the calls can be the entries of one batch, which runs faster than a loop."""
        options = self.recipe.options
        if any(name in arrays or getattr(options, name) is not None for name in _KNOW_THEIR_ENTRY):
            return False
        shape = mapped["q"].shape[1:] if "q" in mapped else arrays["q"].shape
        is_one_entry = shape[:-3] in ((), (1,)) and (len(shape) > 2 or options.layout == "bhsd")
        return is_one_entry and mapped.keys() <= RANKS_WITH_BATCH.keys()


def _entry(arrays: Operands, index: int) -> Operands:
    return {name: array[index, ...] for name, array in arrays.items()}


def _as_batch(arrays: Operands, size: int) -> Operands:
    """Views in which the first axis takes the place of a batch axis that is absent or 1 long."""
    views = {}
    for name, array in arrays.items():
        missing = RANKS_WITH_BATCH[name] + 1 - array.ndim
        view = array[(slice(None), *(None,) * missing)][:, 0]
        views[name] = view if len(view) == size else np.broadcast_to(view, (size, *view.shape[1:]))
    return views


def abstract(*operands: Any, task: Any) -> list[Any]:
    """Inside `shard_map` the results vary between devices as the operands do, which all agree."""
    like = operands[0]
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in task.forms
    ]


def _eager(*operands: Any, task: _Task) -> list[Any]:
    """Outside `jit` nothing needs to be compiled by XLA, and errors keep their types."""
    results = [dlpack_arrays.allocate(dtype_of(dtype), shape) for shape, dtype in task.forms]
    task.run(operands, [result.owner for result in results])
    placed = (x for x in operands if getattr(x, "committed", False) and len(x.devices()) == 1)
    device = getattr(next(placed, None), "device", None)
    return [jax.device_put(result.owner, device) for result in results]


def _staged(*operands: Any, task: _Task) -> Any:
    def callback(context: Any, results: Any, *buffers: Any) -> None:
        task.run(buffers, results)

    return buffer_callback(callback, [jax.ShapeDtypeStruct(*x) for x in task.forms])(*operands)


def _mapped(operands: Any, axes: Any, *, task: _Task) -> tuple[Any, list[int]]:
    size = mapped_size(operands, axes)
    forms = tuple(((size, *shape), dtype) for shape, dtype in task.forms)
    task = task._replace(forms=forms, maps=(tuple(axes), *task.maps))
    return _PRIMITIVE.bind(*operands, task=task), [0] * len(forms)


def _refuse_platform(context: Any, *operands: Any, task: _Task) -> NoReturn:
    raise not_on_cpu("q", " and ".join(context.module_context.platforms))


_PRIMITIVE = Primitive("anyattn")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(abstract)
_PRIMITIVE.def_impl(_eager)
mlir.register_lowering(_PRIMITIVE, _refuse_platform)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_staged), platform="cpu")
batching.primitive_batchers[_PRIMITIVE] = _mapped
