"""Writes the text of one MLIR function on tensors."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

Length = int | str
"""A number, or the name of an index value that holds it at run time."""


class Tensor(NamedTuple):
    name: str
    shape: tuple[Length, ...]
    element: str

    @property
    def type(self) -> str:
        lengths = ("?" if isinstance(length, str) else str(length) for length in self.shape)
        return f"tensor<{'x'.join((*lengths, self.element))}>"

    @property
    def dynamic(self) -> str:
        return ", ".join(length for length in self.shape if isinstance(length, str))

    @property
    def sized_type(self) -> str:
        return self.type + (self.dynamic and f"{{{self.dynamic}}}")


class Function:
    def __init__(self) -> None:
        self.arguments: list[Tensor] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def argument(self, name: str, shape: Sequence[Length], element: str) -> Tensor:
        """Defines each length's name that is new, and checks the others when the function runs.

        The tensor keeps lengths of its own: told that it has another's, IREE drops the check.
        """
        known = {length for it in self.arguments for length in it.shape}
        own = [
            f"%{name}_{axis}" if isinstance(n, str) and n in known else n
            for axis, n in enumerate(shape)
        ]
        tensor = Tensor(f"%{name}", tuple(own), element)
        self.arguments.append(tensor)
        for axis, (length, expected) in enumerate(zip(own, shape, strict=True)):
            if isinstance(length, str):
                self.line(f"{length} = tensor.dim %{name}, {self.index(axis)} : {tensor.type}")
                if length != expected:
                    self.require_equal(length, str(expected), f"axis {axis} of {name}")
        return tensor

    def scalar_argument(self, name: str) -> str:
        tensor = self.argument(name, (), "f32")
        return self.value(f"tensor.extract {tensor.name}[] : {tensor.type}")

    def require_equal(self, first: str, second: str, what: str) -> None:
        """IREE would strip a `cf.assert`. Its status 3 is INVALID_ARGUMENT."""
        differ = self.value(f"arith.cmpi ne, {first}, {second} : index")
        status = self.value("arith.constant 3 : i32")
        failure = f'util.status.check_ok {status}, "{what} does not match the other arguments"'
        self.line(f"scf.if {differ} {{\n  {failure}\n}}")

    def line(self, text: str) -> None:
        self._lines.append(text)

    def value(self, operation: str) -> str:
        name = f"%{next(self._numbers)}"
        self.line(f"{name} = {operation}")
        return name

    def index(self, length: Length) -> str:
        return length if isinstance(length, str) else self.value(f"arith.constant {length} : index")

    def number(self, value: float) -> str:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        return self.value(f"arith.constant 0x{bits:08X} : f32  // {value:.9g}")

    def times(self, first: Length, second: Length) -> Length:
        if isinstance(first, int) and isinstance(second, int):
            return first * second
        return self.value(f"arith.muli {self.index(first)}, {self.index(second)} : index")

    def empty(self, shape: Sequence[Length], element: str) -> Tensor:
        tensor = Tensor("", tuple(shape), element)
        return tensor._replace(name=self.value(f"tensor.empty({tensor.dynamic}) : {tensor.type}"))

    def filled(self, shape: Sequence[Length], element: str, value: str) -> Tensor:
        it = self.empty(shape, element)
        fill = f"linalg.fill ins({value} : {element}) outs({it.name} : {it.type}) -> {it.type}"
        return it._replace(name=self.value(fill))

    def reshaped(self, tensor: Tensor, shape: Sequence[Length]) -> Tensor:
        """IREE would move the `tensor` dialect's reshapes into the op, and change its loops."""
        new = tensor._replace(shape=tuple(shape))
        if new == tensor:
            return tensor
        before, after = tensor.sized_type, new.sized_type
        return new._replace(
            name=self.value(f"flow.tensor.reshape {tensor.name} : {before} -> {after}")
        )

    def reinterpreted(self, tensor: Tensor, element: str) -> Tensor:
        new = tensor._replace(element=element)
        cast = f"flow.tensor.bitcast {tensor.name} : {tensor.sized_type} -> {new.sized_type}"
        return new._replace(name=self.value(cast))

    def table(self, values: NDArray[Any], element: str) -> Tensor:
        it = Tensor("", values.shape, element)
        constant = f'arith.constant dense<"0x{values.tobytes().hex()}"> : {it.type}'
        return it._replace(name=self.value(constant))

    def resized(self, tensor: Tensor, shape: Sequence[Length]) -> Tensor:
        """Padded with zeros at the end of each axis, or cut there."""
        new = tensor._replace(shape=tuple(shape))
        if new == tensor:
            return tensor
        grows = any(
            isinstance(a, int) and a < int(b) for a, b in zip(tensor.shape, shape, strict=True)
        )
        sizes = ", ".join(map(str, tensor.shape if grows else shape))
        corner = f"{[0] * len(shape)} [{sizes}] {[1] * len(shape)}"
        if grows:
            zero = "0" if tensor.element.startswith("i") else "0.0"
            zeros = self.filled(
                shape, new.element, self.value(f"arith.constant {zero} : {new.element}")
            )
            text = f"insert_slice {tensor.name} into {zeros.name}{corner} : {tensor.type} into"
        else:
            text = f"extract_slice {tensor.name}{corner} : {tensor.type} to"
        return new._replace(name=self.value(f"tensor.{text} {new.type}"))

    def generic(
        self,
        inputs: Sequence[tuple[Tensor, Sequence[int]]],
        start: Tensor,
        body: Sequence[str],
        result: str,
    ) -> Tensor:
        """`body` turns `%in0`... and `%old` into `result`. Each input comes with its loops.

        The first loops are those of `start`, and any others are reduced.
        """
        rank = len(start.shape)
        count = max([rank, *(loop + 1 for _, used in inputs for loop in used)])
        loops = [f"d{loop}" for loop in range(count)]
        uses = [*(used for _, used in inputs), range(rank)]
        maps = ", ".join(_map(loops, [loops[loop] for loop in used]) for used in uses)
        kinds = ", ".join(['"parallel"'] * rank + ['"reduction"'] * (count - rank))
        tensors = [tensor for tensor, _ in inputs]
        reads = f"ins({_listed(tensors)}) " if tensors else ""
        scalars = "".join(f"%in{n}: {it.element}, " for n, it in enumerate(tensors))
        name = self.value(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}\n"
            f"    {reads}outs({_listed([start])}) {{\n"
            f"^bb0({scalars}%old: {start.element}):\n"
            f"{_block([*body, f'linalg.yield {result} : {start.element}'])}\n}} -> {start.type}"
        )
        return start._replace(name=name)

    def one_kernel(self, write: Callable[[], Tensor]) -> Tensor:
        """Makes all that `write` adds a single dispatch."""
        result, region = self._region(write, "flow.return")
        kernel = f"flow.dispatch.region -> ({result.sized_type}) {region}"
        return result._replace(name=self.value(kernel))

    def replaced_if(self, condition: str, tensor: Tensor, write: Callable[[], Tensor]) -> Tensor:
        """`tensor`, or another of its shape. The host decides, so `write` costs nothing unused."""
        then, otherwise = (self._region(it, "scf.yield")[1] for it in (write, lambda: tensor))
        name = self.value(f"scf.if {condition} -> ({tensor.type}) {then} else {otherwise}")
        return tensor._replace(name=name)

    def _region(self, write: Callable[[], Tensor], ending: str) -> tuple[Tensor, str]:
        before, self._lines = self._lines, []
        result = write()
        body = _block([*self._lines, f"{ending} {_listed([result])}"])
        self._lines = before
        return result, f"{{\n{body}\n}}"

    def attention(
        self,
        loops: Sequence[str],
        operands: Sequence[tuple[Tensor, Sequence[str]]],
        scale: str,
        starts: Sequence[tuple[Tensor, Sequence[str]]],
        body: Sequence[str],
        decomposition: Sequence[str],
        *,
        is_tuned: bool,
    ) -> list[Tensor]:
        """The op on q, k, v and perhaps a mask, in the generic form that every release reads.

        Three `starts`, for the output, row_max and row_sum, make it the online op. `body` turns
        `%score` into `%new`.
        """
        entries = [(it.name, it.type, used) for it, used in (*operands, *starts)]
        entries.insert(3, (scale, "f32", ()))
        names, types, uses = zip(*entries, strict=True)
        maps = ",\n".join(f"      {_map(loops, used)}" for used in uses)
        config = ",\n      ".join(decomposition)
        config = config and f",\n    decomposition_config = {{\n      {config}}}"
        region = _block([*body, "iree_linalg_ext.yield %new : f32"])
        results = [it._replace(name=f"%result{n}") for n, (it, _) in enumerate(starts)]
        self.line(
            f"{', '.join(it.name for it in results)} = "
            f'"iree_linalg_ext.{"online_" * (len(starts) > 1)}attention"({", ".join(names)}) <{{\n'
            f"    indexing_maps = [\n{maps}]{config}}}> ({{\n"
            f"^bb0(%score: f32):\n{region}\n}}) {'{compilation_info = #tuning} ' * is_tuned}"
            f": ({', '.join(types)}) -> ({', '.join(it.type for it in results)})"
        )
        return results

    def module(self, results: Sequence[Tensor], aliases: Mapping[str, str]) -> str:
        head = "".join(f"#{name} = {text}\n\n" for name, text in aliases.items())
        arguments = ", ".join(f"{it.name}: {it.type}" for it in self.arguments)
        types = ", ".join(it.type for it in results)
        body = _block([*self._lines, f"return {_listed(results)}"])
        return f"{head}func.func @main({arguments}) -> ({types}) {{\n{body}\n}}\n"


def _map(loops: Sequence[str], used: Sequence[str]) -> str:
    return f"affine_map<({', '.join(loops)}) -> ({', '.join(used)})>"


def _listed(tensors: Sequence[Tensor]) -> str:
    return f"{', '.join(it.name for it in tensors)} : {', '.join(it.type for it in tensors)}"


def _block(lines: Sequence[str]) -> str:
    return "\n".join(f"  {part}" for line in lines for part in line.split("\n"))
