"""One JAX primitive, which runs a pass on XLA's own buffers.

It calls back into Python and not straight into a kernel, so that lengths, offsets and page numbers
get the checks of any other call, and a plan may depend on them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anyattn._core.dtypes import dtype_of
from anyattn._core.errors import UnsupportedError
from anyattn._frameworks import dlpack_arrays
from anyattn._frameworks.jax.arrays import not_on_cpu
from anyattn._frameworks.jax.host import Axes, Pass
from anyattn._frameworks.jax.recipe import Operands


class _Task(NamedTuple):
    work: Pass
    operands: tuple[str, ...]
    results: tuple[str, ...]
    forms: tuple[tuple[tuple[int, ...], Any], ...]
    """Each result's shape and dtype."""
    maps: tuple[Axes, ...] = ()

    def __repr__(self) -> str:
        return f"({', '.join(self.operands)}) -> ({', '.join(self.results)})"

    def run(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self.work.run_mapped(
            dict(zip(self.operands, map(np.asarray, operands), strict=True)),
            dict(zip(self.results, map(np.asarray, results), strict=True)),
            self.maps,
        )


def run(work: Pass, operands: Operands, forms: dict[str, Any]) -> Operands:
    task = _Task(work, tuple(operands), tuple(forms), tuple(forms.values()))
    return dict(zip(forms, _PRIMITIVE.bind(*operands.values(), task=task), strict=True))


def _abstract(*operands: Any, task: _Task) -> list[Any]:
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
    size = next(x.shape[at] for x, at in zip(operands, axes, strict=True) if at is not None)
    forms = tuple(((size, *shape), dtype) for shape, dtype in task.forms)
    task = task._replace(forms=forms, maps=(tuple(axes), *task.maps))
    return _PRIMITIVE.bind(*operands, task=task), [0] * len(forms)


def _refuse_platform(context: Any, *operands: Any, task: _Task) -> NoReturn:
    raise not_on_cpu("q", " and ".join(context.module_context.platforms))


def _refuse_tangents(*arguments: Any, task: _Task) -> NoReturn:
    raise UnsupportedError("anyattn has no second derivatives, only first ones in reverse mode")


_PRIMITIVE = Primitive("anyattn")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(_abstract)
_PRIMITIVE.def_impl(_eager)
mlir.register_lowering(_PRIMITIVE, _refuse_platform)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_staged), platform="cpu")
batching.primitive_batchers[_PRIMITIVE] = _mapped
ad.primitive_jvps[_PRIMITIVE] = _refuse_tangents
