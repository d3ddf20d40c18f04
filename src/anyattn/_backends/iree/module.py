"""The exported module: `main` brings its arguments into the op's shape, and the result back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from anyattn._backends.iree.ir import Function, Length, Tensor
from anyattn._backends.iree.signature import ELEMENTS, MASK_ELEMENTS, Signature
from anyattn._backends.iree.tuning import SPARE_KEYS, Lowering
from anyattn._backends.sizes import round_up

KNEE = 1e38
"""The op multiplies a mask by log2(e). So that none overflows, what lies beyond this is halved."""


# Each makes `%both`, whether a key is seen, from `%visible` and an element of the caller's mask.
_JOINING = {
    "i1": ["%both = arith.andi %visible, %in0 : i1"],
    "f32": [
        "%hidden = arith.constant 0xFF800000 : f32",
        "%allowed = arith.cmpf une, %in0, %hidden : f32",
        "%both = arith.andi %visible, %allowed : i1",
        "%half = arith.constant 0.5 : f32",
        f"%half_knee = arith.constant {KNEE / 2:e} : f32",
        "%halved = arith.mulf %in0, %half : f32",
        "%low = arith.subf %halved, %half_knee : f32",
        "%high = arith.addf %halved, %half_knee : f32",
        "%raised = arith.maximumf %in0, %low : f32",
        "%bounded = arith.minimumf %raised, %high : f32",
        "%bounded_or_hidden = arith.select %both, %bounded, %hidden : f32",
    ],
}


class Writer:
    """`element` is the type of the op's operands."""

    def __init__(self, signature: Signature, element: str, lowering: Lowering | None) -> None:
        self.signature, self.element, self.lowering = signature, element, lowering
        self.code = Function()
        self.rows = signature.row_loops
        self.loops = [*self.rows, "n", "k1", "k2"]
        shared = [loop for loop in self.rows if loop[0] in "bh"]
        self.uses = [*self.rows, "k1"], [*shared, "k2", "k1"], [*shared, "k2", "n"]
        """The loops of q, k and v."""
        varying = signature.masked_axes or signature.row_loops["m"]
        self.mask_loops = [*(loop for loop, axes in self.rows.items() if axes[0] in varying), "k2"]
        self.lengths: dict[str, Length] = {**signature.lengths}
        if signature.dynamic:
            self.lengths |= {"b": 1 if signature.layout == "bmk" else "%batch", "h": "%kv_heads"}
        self.sizes: dict[str, Length] = {}
        self.padded: dict[str, Length] = {}

    def write(self) -> str:
        code = self.code
        q, k, v, mask = self._tensor_arguments()
        scale, v_scale = self._scales()
        self._measure_loops()
        shape = (*q.shape[:-1], v.shape[-1])
        pairs = zip((q, k, v), self.uses, strict=True)
        q, k, v = (self._operand(tensor, loops, self.element) for tensor, loops in pairs)
        mask = mask and self._operand(mask, self.mask_loops, mask.element)
        counts = mask and self._visible_counts(mask)

        def result(k: Tensor, v: Tensor) -> Tensor:
            operands = list(zip((q, k, v), self.uses, strict=True))
            if self.lowering and self.lowering.target.family == "cpu":
                operands[1] = self._keys_along_lanes(*operands[1])
            return code.one_kernel(
                lambda: self._finish(self._attend(operands, mask, scale), counts, v_scale)
            )

        def without_hidden_faults() -> Tensor:
            finite = result(self._finite_part(k), self._finite_part(v))
            return self._with_visible_faults(finite, k, v, mask, v_scale)

        out = result(k, v)
        if self.signature.may_hide_nan:  # In the op, a weight of zero does not keep a NaN out.
            out = code.replaced_if(self._has_fault(out), out, without_hidden_faults)
        out = code.resized(out, [self.sizes[loop] for loop in (*self.rows, "n")])
        out = code.reshaped(out, shape)
        aliases = {"tuning": self.lowering.compilation_info(self.loops)} if self.lowering else {}
        return code.module([out], aliases)

    def _tensor_arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        it, code, stored = self.signature, self.code, ELEMENTS[self.signature.dtype]
        batch, kv_heads = self.lengths["b"], self.lengths["h"]
        heads: Length = "%heads" if it.dynamic else it.heads

        def outer(count: Length) -> tuple[Length, ...]:
            if it.layout == "bhsd":
                return batch, count
            return (count if it.dynamic else code.times(batch, count),)

        q = code.argument("q", (*outer(heads), it.queries, it.head_size), stored)
        k = code.argument("k", (*outer(kv_heads), it.keys, it.head_size), stored)
        v = code.argument("v", (*outer(kv_heads), it.keys, it.value_size), stored)
        if it.dynamic:
            expected = code.index(code.times(kv_heads, self.lengths["g"]))
            code.require_equal("%heads", expected, f"axis {len(q.shape) - 3} of q")
        if not it.mask:
            return q, k, v, None
        axes = {"b": batch, "h": heads, "q": it.queries, "k": it.keys}
        shape = [axes[axis] for axis in it.mask_axes]
        return q, k, v, code.argument("mask", shape, MASK_ELEMENTS[it.mask])

    def _scales(self) -> tuple[str, str | None]:
        """Those of the scores and of the result."""
        it, code = self.signature, self.code
        scale = code.scalar_argument("scale") if it.scale is None else code.number(it.scale)
        if not it.qkv_scales:
            return scale, None
        for name in ("q_scale", "k_scale"):
            scale = code.value(f"arith.mulf {scale}, {code.scalar_argument(name)} : f32")
        return scale, code.scalar_argument("v_scale")

    def _measure_loops(self) -> None:
        for loop, axes in self.rows.items():
            self.sizes[loop] = reduce(self.code.times, (self.lengths[axis] for axis in axes))
        self.padded = dict(self.sizes)
        for loop in self.loops[-4:]:
            size = self.sizes[loop] = self.signature.loop_sizes[loop]
            step = self.lowering.multiples[loop] if self.lowering else 1
            self.padded[loop] = round_up(max(size, 2), step)  # IREE would drop a loop of 1.

    def _empty(self, loops: Sequence[str], element: str) -> Tensor:
        return self.code.empty([self.padded[loop] for loop in loops], element)

    def _operand(self, tensor: Tensor, loops: Sequence[str], element: str) -> Tensor:
        code = self.code
        tensor = code.reshaped(tensor, [self.sizes[loop] for loop in loops])
        if tensor.element != element:
            tensor = self._widened(tensor, element)
        return code.resized(tensor, [self.padded[loop] for loop in loops])

    def _keys_along_lanes(self, k: Tensor, loops: list[str]) -> tuple[Tensor, list[str]]:
        """Transposes k once, which the op would otherwise do in every step."""
        code, swapped = self.code, [*loops[:-2], "k1", "k2"]
        *outer, keys, size = k.shape
        columns = int(keys) + SPARE_KEYS
        inputs = [(code.resized(k, (*outer, columns, size)), [swapped.index(it) for it in loops])]
        wide = code.one_kernel(
            lambda: code.generic(inputs, code.empty((*outer, size, columns), "f32"), [], "%in0")
        )
        return code.resized(wide, (*outer, size, keys)), swapped

    def _widened(self, tensor: Tensor, element: str) -> Tensor:
        """Exact, but for int32 beyond 2**24."""
        code, stored = self.code, tensor.element
        conversion = "sitofp" if stored.startswith("i") else "extf"
        body = [f"%new = arith.{conversion} %in0 : {stored} to {element}"]
        if stored.startswith("f8"):  # By a table, as IREE cannot convert these on NVIDIA GPUs.
            tensor = code.reinterpreted(tensor, "i8")
            values = np.arange(256, dtype=np.uint8).view(self.signature.dtype.numpy)
            table = code.table(values.astype(f"<f{int(element[1:]) // 8}"), element)
            body = [
                "%bits = arith.index_castui %in0 : i8 to index",
                f"%new = tensor.extract {table.name}[%bits] : {table.type}",
            ]
        inputs = [(tensor, range(len(tensor.shape)))]
        return code.one_kernel(
            lambda: code.generic(inputs, code.empty(tensor.shape, element), body, "%new")
        )

    def _attend(
        self, operands: list[tuple[Tensor, list[str]]], mask: Tensor | None, scale: str
    ) -> Tensor:
        it, code, out_loops = self.signature, self.code, [*self.rows, "n"]
        if mask or it.causal or self.padded["k2"] != it.keys:
            operands = [*operands, (self._whole_mask(mask), self.mask_loops)]
        # The op rounds its own scale times log2(e), and q times that, to q's type. So it gets the
        # scale that makes this 1, and the scores get the rest in float32.
        gain = code.value(f"arith.mulf {scale}, {code.number(1 / math.log(2))} : f32")
        (out,) = code.attention(
            self.loops,
            operands,
            code.number(math.log(2)),
            [(self._empty(out_loops, "f32"), out_loops)],
            [f"%new = arith.mulf %score, {gain} : f32"],
            self.lowering.product_configs(self.loops) if self.lowering else [],
            is_tuned=bool(self.lowering),
        )
        return out

    def _has_fault(self, out: Tensor) -> str:
        """Whether any element is not finite. One sum of them all would have a single workgroup."""
        code = self.code
        by_row = self._faults_by_row(out)
        # On a GPU, IREE cannot reduce a dynamic axis together with another.
        by_row = code.reshaped(by_row, [reduce(code.times, by_row.shape)])
        total = code.one_kernel(
            lambda: code.generic(
                [(by_row, [0])],
                code.filled((), "f32", code.number(0)),
                ["%new = arith.addf %old, %in0 : f32"],
                "%new",
            )
        )
        value = code.value(f"tensor.extract {total.name}[] : {total.type}")
        return code.value(f"arith.cmpf uno, {value}, {value} : f32")

    def _faults_by_row(self, tensor: Tensor) -> Tensor:
        """NaN for each row that is not finite, and 0 for the others."""
        code = self.code
        body = [*_testing("%in0", tensor.element), "%new = arith.addf %old, %fault : f32"]
        start = code.filled(tensor.shape[:-1], "f32", code.number(0))
        return code.generic([(tensor, range(len(tensor.shape)))], start, body, "%new")

    def _finite_part(self, tensor: Tensor) -> Tensor:
        code, element = self.code, tensor.element
        body = [
            *_testing("%in0", element),
            f"%zero = arith.constant 0.0 : {element}",
            f"%new = arith.select %is_finite, %in0, %zero : {element}",
        ]
        inputs = [(tensor, range(len(tensor.shape)))]
        return code.one_kernel(
            lambda: code.generic(inputs, code.empty(tensor.shape, element), body, "%new")
        )

    def _with_visible_faults(
        self, out: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, v_scale: str | None
    ) -> Tensor:
        """Adds what `_finite_part` left out to the rows that see it: a key spoils a whole row."""
        code, loops = self.code, [*self.rows, "n", "k2"]
        operands = [(mask, self.mask_loops)] if mask else []
        operands += [(self._faults_by_row(k), self.uses[1][:-1]), (v, self.uses[2])]
        of_key, of_value = (f"%in{len(operands) - back}" for back in (2, 1))
        body = [
            *self._visibility(loops.index("m"), loops.index("k2")),
            *(_JOINING[mask.element] if mask else []),
            *_testing(of_value, v.element),
            "%zero = arith.constant 0.0 : f32",
            "%left_out = arith.select %is_finite, %zero, %wide : f32",
            f"%either = arith.addf %left_out, {of_key} : f32",
            f"%seen = arith.select {'%both' if mask else '%visible'}, %either, %zero : f32",
            "%new = arith.addf %old, %seen : f32",
        ]
        inputs = [(it, [loops.index(loop) for loop in used]) for it, used in operands]
        faults = code.generic(inputs, code.filled(out.shape, "f32", code.number(0)), body, "%new")
        body = [
            _converted("%wide", "%in0", out.element, "f32"),
            f"%scaled = arith.mulf %in1, {v_scale or code.number(1)} : f32",
            "%sum = arith.addf %wide, %scaled : f32",
            _converted("%new", "%sum", "f32", out.element),
        ]
        inputs = [(it, list(range(len(out.shape)))) for it in (out, faults)]
        return code.generic(inputs, code.empty(out.shape, out.element), body, "%new")

    def _whole_mask(self, given: Tensor | None) -> Tensor:
        """Adds causality and padding. The kernel computes it tile by tile, so it takes no memory.

        The op's own region cannot do this: an index there counts from the start of the tile.
        """
        axes = range(len(self.mask_loops))
        body = self._visibility(axes[-2], axes[-1])
        whole = self._empty(self.mask_loops, given.element if given else "i1")
        if not given:
            return self.code.generic([], whole, body, "%visible")
        result = "%both" if given.element == "i1" else "%bounded_or_hidden"
        return self.code.generic([(given, axes)], whole, body + _JOINING[given.element], result)

    def _visibility(self, row_axis: int, key_axis: int | None) -> list[str]:
        """Defines `%visible`. With no `key_axis`, that is for the first key."""
        it = self.signature
        key = "arith.constant 0" if key_axis is None else f"linalg.index {key_axis}"
        body = [f"%key = {key} : index", f"%keys = arith.constant {it.keys} : index"]
        if not it.causal:
            return [*body, "%visible = arith.cmpi slt, %key, %keys : index"]
        return [
            *body,
            f"%row = linalg.index {row_axis} : index",
            f"%queries = arith.constant {it.queries} : index",
            "%query = arith.remui %row, %queries : index",
            "%offset = arith.subi %keys, %queries : index",
            "%position = arith.addi %query, %offset : index",
            "%visible = arith.cmpi sle, %key, %position : index",
        ]

    def _visible_counts(self, mask: Tensor) -> Tensor:
        code, axes = self.code, range(len(mask.shape))
        body = [
            *self._visibility(axes[-2], axes[-1]),
            *_JOINING[mask.element],
            "%count = arith.uitofp %both : i1 to f32",
            "%new = arith.addf %old, %count : f32",
        ]
        none = code.filled(mask.shape[:-1], "f32", code.number(0))
        return code.generic([(mask, axes)], none, body, "%new")

    def _finish(self, out: Tensor, counts: Tensor | None, v_scale: str | None) -> Tensor:
        """Applies v's scale and rounds. Rows that see no key, which the op makes NaN, become 0."""
        it, code = self.signature, self.code
        inputs: list[tuple[Tensor, Sequence[int]]] = [(out, range(len(out.shape)))]
        body, value = [], "%in0"
        if v_scale:
            body.append(f"%real = arith.mulf {value}, {v_scale} : f32")
            value = "%real"
        if counts or (it.causal and it.queries > it.keys):
            body.append("%zero = arith.constant 0.0 : f32")
            if counts:
                inputs.append((counts, [self.loops.index(loop) for loop in self.mask_loops[:-1]]))
                body.append("%visible = arith.cmpf ogt, %in1, %zero : f32")
            else:
                body += self._visibility(self.loops.index("m"), None)
            body.append(f"%kept = arith.select %visible, {value}, %zero : f32")
            value = "%kept"
        if it.out_element != "f32":
            body.append(f"%rounded = arith.truncf {value} : f32 to {it.out_element}")
            value = "%rounded"
        if not body:
            return out
        return code.generic(inputs, code.empty(out.shape, it.out_element), body, value)


def _testing(value: str, element: str) -> list[str]:
    """Defines the value as float32 in `%wide`, `%is_finite`, and `%fault`: 0 if so, else NaN."""
    return [
        _converted("%wide", value, element, "f32"),
        "%fault = arith.subf %wide, %wide : f32",
        "%is_finite = arith.cmpf ord, %fault, %fault : f32",
    ]


def _converted(name: str, value: str, before: str, after: str) -> str:
    """To or from float32."""
    operation = "bitcast" if before == after else "extf" if after == "f32" else "truncf"
    return f"{name} = arith.{operation} {value} : {before} to {after}"
