"""Writes a call's launches down as one Python function, which repeats them on other tensors.

The launches are made for arrays at made-up addresses, from which each argument's source is read.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from anyattn._backends.protocol import Replay
from anyattn._backends.sizes import round_up
from anyattn._backends.triton.launch import Launch, compiled
from anyattn._backends.triton.records import Sizes, Spec, View
from anyattn._backends.triton.staging import Stage
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import DType
from anyattn._problem.options import FUNCTIONS, Arguments, replaced
from anyattn._problem.scores import may_index_out_of_range

if TYPE_CHECKING:
    from anyattn._backends.triton.execution import TritonPlan

_SOURCE_BIT = 48
_ALIGNMENT = 256
_LENGTHS = ("keys", "k_tokens", "listed_keys")


class _Script:
    """The function's text, and the objects that it names."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._sources: list[tuple[str, int]] = [("", 0)]

    def name(self, value: Any) -> str:
        self.objects[name := f"object_{len(self.objects)}"] = value
        return name

    def address(self, source: str, like: int = 0) -> int:
        """A made-up one that stands for this text, and is aligned as `like` is."""
        self._sources.append((source, like % 16))
        return (len(self._sources) - 1 << _SOURCE_BIT) + like % 16

    def source(self, address: int) -> str:
        index, offset = divmod(address, 1 << _SOURCE_BIT)
        source, own_offset = self._sources[index]
        return source if offset == own_offset else f"{source} + {offset - own_offset}"

    def allocate(self, variable: str, make: Any, *arguments: Any, **options: Any) -> int:
        maker = partial(make, *arguments, **options, device=self.device)
        self.lines.append(f"{variable}_address = ({variable} := {self.name(maker)}()).data_ptr()")
        return self.address(f"{variable}_address")


class _RecordedStage(Stage):
    """All scratch memory is one allocation."""

    def __init__(self, script: _Script, *arguments: Any) -> None:
        self._script, self.scratch_bytes = script, 0
        self._scratch = script.address("scratch_address")
        super().__init__(*arguments)

    def _memory(self, size: int) -> int:
        self.scratch_bytes += round_up(size, _ALIGNMENT)
        return self._scratch + self.scratch_bytes - round_up(size, _ALIGNMENT)

    def _filled(self, value: Any, dtype: DType) -> int:
        variable, own = f"filled_{len(self._script.lines)}", getattr(torch, dtype.name)
        return self._script.allocate(variable, torch.full, (1,), value, dtype=own)


def record(plan: TritonPlan, inputs: Arguments, names: Sequence[str], grows: bool) -> Replay | None:
    problem = plan.problem
    if not _is_repeatable(plan, inputs, names) or (grows and plan.choice.shape.descriptors):
        return None
    script = _Script(problem.q.device)
    inputs = _made_up(script, inputs, names)
    stage = _RecordedStage(script, problem, inputs)

    def result(variable: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        address = script.allocate(variable, torch.empty, *shape, dtype=getattr(torch, dtype.name))
        return Array(Form.contiguous(dtype, shape), address, None)

    out = result("out", problem.out.dtype, problem.out_shape)
    lse = problem.lse_shape and result("lse", problem.sum_dtype, problem.lse_shape)
    launches = list(plan.launches(stage, inputs, plan.results(stage, out, lse or None, None)))
    if stage.scratch_bytes:
        script.allocate("scratch", torch.empty, stage.scratch_bytes, dtype=torch.uint8)
    writer = _Writer(script, inputs, grows)
    for launch in launches:
        script.lines.append(writer.call(launch, compiled(launch, plan.gpu, script.device.index)))

    driver = triton.runtime.driver.active
    body = [
        f"if {script.name(driver.get_current_device)}() != {script.device.index}: return None",
        f"stream = {script.name(driver.get_current_stream)}({script.device.index})",
        *script.lines,
        "return out, lse" if lse else "return out",
    ]
    exec("def replay(tensors, addresses, growth):\n    " + "\n    ".join(body), script.objects)
    replay: Replay = script.objects["replay"]
    return replay


def _is_repeatable(plan: TritonPlan, inputs: Arguments, names: Sequence[str]) -> bool:
    """Whether the host does nothing for it but allocate and launch."""
    problem, device = plan.problem, plan.problem.q.device
    arrays = [getattr(inputs, name) for name in names]
    arrays += [
        table for it in FUNCTIONS if getattr(inputs, it) for table in getattr(inputs, it).tables
    ]
    return (
        all(
            type(it) is Array and it.form.device == device and math.prod(it.form.shape)
            for it in arrays
        )
        and not problem.is_indexed
        and not (inputs.validate and may_index_out_of_range(problem, inputs))
    )


def _made_up(script: _Script, inputs: Arguments, names: Sequence[str]) -> Arguments:
    """In the order of a replay's addresses: the named arrays, then each function's tables."""
    places = count()

    def moved(array: Array) -> Array:
        address = script.address(f"addresses[{next(places)}]", array.address)
        # One tensor may be both k and v in this call, and not in the next.
        owner = array.owner.detach() if isinstance(array.owner, torch.Tensor) else None
        return Array(array.form, address, owner)

    changes: dict[str, Any] = {name: moved(getattr(inputs, name)) for name in names}
    for name in FUNCTIONS:
        if function := getattr(inputs, name):
            changes[name] = function._replace(tables=tuple(map(moved, function.tables)))
    return replaced(inputs, changes)


class _Writer:
    def __init__(self, script: _Script, inputs: Arguments, grows: bool) -> None:
        self._script, self._grows = script, grows
        self._owners = [id(array.owner) for array in inputs[:3]]
        self._growing = (
            {inputs.k.address: "growth[1]", inputs.v.address: "growth[2]"} if grows else {}
        )

    def call(self, launch: Launch, kernel: Any) -> str:
        """As `kernel[programs](*arguments)` calls the launcher, but with no hooks."""
        run, *handles = map(
            self._script.name, (kernel.run, kernel.function, kernel.packed_metadata)
        )
        fixed = (*map(str, launch.programs), "stream", *handles, "None", "None", "None")
        return run + _tuple((*fixed, *map(self._text, launch.arguments)))

    def _text(self, value: Any) -> str:
        if isinstance(value, View):
            strides = self._growing.get(value.base, value.strides)
            return f"({self._script.source(value.base)}, {strides}, None)"
        if isinstance(value, TensorDescriptor):
            rebased = self._script.name(_descriptors_like(value))
            return f"{rebased}(tensors[{self._owners.index(id(value.base))}])"
        if isinstance(value, Spec):  # The launcher skips constants.
            return repr((None,) * len(value))
        if isinstance(value, Sizes) and self._grows:
            pairs = value._asdict().items()
            return _tuple("growth[0]" if name in _LENGTHS else self._text(it) for name, it in pairs)
        if isinstance(value, tuple):
            return _tuple(map(self._text, value))
        return self._script.name(value) if isinstance(value, float) else repr(value)


def _tuple(items: Iterable[str]) -> str:
    return f"({', '.join(items)},)"


def _descriptors_like(recorded: Any) -> type:
    """They take only a tensor, and skip the checks that the recorded one has passed."""

    def rebase(descriptor: Any, base: torch.Tensor) -> None:
        descriptor.base = base

    fields = vars(recorded) | {"base": None, "__init__": rebase}
    return type("Rebased", (TensorDescriptor,), fields)
