"""A planned call on the device, and its kernels described for a target that may be absent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.protocol import Explanation, Gradients, KernelReport, Residuals, Tiles
from anyattn._backends.sizes import ceil_div
from anyattn._backends.webgpu import DEVICE_NAME, kernels, planner
from anyattn._backends.webgpu.accessors import Storage
from anyattn._backends.webgpu.device import Binding, float_bits, the_device
from anyattn._backends.webgpu.expressions import ROLES, captured, table_name
from anyattn._backends.webgpu.operands import (
    MASKS,
    VECTORS,
    Operand,
    Window,
    storage_of,
    table_storage,
)
from anyattn._backends.webgpu.source import Kernel
from anyattn._backends.webgpu.targets import Target
from anyattn._backends.webgpu.work import Job, divided, whole_job
from anyattn._core.arrays import Array
from anyattn._core.errors import UnsupportedError
from anyattn._expr.evaluate import index_error
from anyattn._expr.nodes import Expression
from anyattn._problem.dropout import Dropout, dropout_of, row_key
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.scores import functions_of
from anyattn._problem.visibility import hidden_share, without_masks


class WebGpuPlan:
    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        self.problem, self.target = problem, target
        self.tiling = planner.choose(problem, tiles, target)
        self.forms = kernels.forms_of(problem)

    def run(
        self, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        if 0 not in self.problem.out.shape:
            Call(self, inputs, {"out": out, "lse": lse}, the_device()).run()

    def spec(
        self, storage: dict[str, Storage], expressions: dict[str, Expression], wide: bool
    ) -> kernels.Spec:
        problem = self.problem
        read = tuple(item for item in storage.items() if item[0] not in kernels.FINISHING)
        options = wide, problem.is_paged, bool(problem.options.dropout_p), self.target.subgroups
        return kernels.Spec(self.tiling, read, tuple(expressions.items()), *options)

    def build(
        self, storage: dict[str, Storage], expressions: dict[str, Expression], wide: bool
    ) -> tuple[Kernel, Kernel]:
        """The kernel that attends, and the one that finishes the rows."""
        finishing = map(storage.get, kernels.FINISHING)
        finish = kernels.finishing_kernel(self.problem.value_size, *finishing)
        return kernels.attention_kernel(self.spec(storage, expressions, wide)), finish

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None:
        raise UnsupportedError('the "webgpu" back end does not support gradients')

    def explain(self, inputs: Arguments) -> Explanation:
        problem, tiling = self.problem, self.tiling
        widths = {
            name: storage_of(
                name, form, 0 if name == "out" else getattr(inputs, name).address
            ).width
            for name, form in self.forms.items()
            if name in (*VECTORS, *MASKS)
        }
        if problem.q.device == DEVICE_NAME:
            inputs = without_masks(inputs)
        queries = max(tiling.block_q // max(problem.group, 1), 1)
        return Explanation(
            backend="webgpu",
            kernel=tiling.kernel,
            target=self.target.name,
            threads=tiling.threads,
            tiles=Tiles(tiling.block_q, tiling.block_kv),
            vector_widths=widths,
            skipped=hidden_share(problem, inputs, queries, tiling.block_kv),
            details=_details(tiling, self.target),
        )


class Call:
    """`device` is the `Device`, or an export's recorder."""

    def __init__(
        self, plan: WebGpuPlan, inputs: Arguments, results: dict[str, Array | None], device: Any
    ) -> None:
        self._plan, self._inputs, self._device = plan, inputs, device
        problem = plan.problem
        self._functions = functions_of(problem, inputs)
        self._wide = not all(it.fits_32_bits for it in self._functions.values())
        if self._wide and not plan.target.int64:
            raise UnsupportedError(
                'the "webgpu" back end does not support integers that may pass 32 bits in a '
                f"function or in ALiBi's distances, as {plan.target.name} has no 64-bit integers"
            )
        arrays: dict[str, Any] = inputs._asdict() | results
        self._operands = {
            name: Operand(
                name, arrays[name]._replace(form=form), storage_of(name, form, arrays[name].address)
            )
            for name, form in plan.forms.items()
        }
        sinks, out = self._operands.get("sinks"), self._operands["out"]
        if sinks and sinks.shares_buffer_with(out):
            raise UnsupportedError("on WebGPU, sinks and out cannot be views of one device array")
        self._arguments = {
            "scale": float_bits(problem.scale),
            "group": problem.group,
            "block_q": plan.tiling.block_q,
        }
        for role, bounded in self._functions.items():
            self._arguments |= captured(role, bounded.function)
            for slot, table in enumerate(bounded.function.tables):
                name, form = table_name(role, slot), table.form
                storage = table_storage(form.dtype, form.device, self._wide)
                self._operands[name] = Operand(name, table, storage)
        self._bindings: dict[str, Binding] = {}

    def run(self) -> None:
        plan = self._plan
        storage = {name: operand.storage for name, operand in self._operands.items()}
        expressions = {role: it.function.expression for role, it in self._functions.items()}
        attend, finish = plan.build(storage, expressions, self._wide)
        if kernels.FAULTS in attend.buffers:
            self._bindings["faults"] = self._device.zeros(4 * len(ROLES))
        whole = whole_job(plan.problem, self._inputs, plan.tiling, plan.target)
        for job in divided(whole, self._binding_sizes):
            self._enter(job)
            self._attend(attend, job)
            self._raise_any_fault()
            self._finish(finish, job, storage["out"])

    def _window(self, name: str, job: Job, run: range) -> Window:
        whole = self._operands[name].whole
        if name in ("q", "q_scale", "out", "lse"):
            return (*job.query_window, whole[3])
        if name in ("k", "v", "k_scale", "v_scale"):
            return (*job.key_window(run), whole[3])
        return (job.sequences, job.heads, job.queries, run) if name in MASKS else whole

    def _binding_sizes(self, job: Job) -> list[int]:
        return [
            max((operand.size(self._window(name, job, run)) for run in runs), default=0)
            for name, operand in self._operands.items()
            for runs in [[job.keys] if name in kernels.FINISHING else job.runs]
        ]

    def _bind(self, names: Iterable[str], job: Job, run: range) -> None:
        for name in names:
            window, is_result = self._window(name, job, run), name in ("out", "lse")
            bound = self._operands[name].bind(self._device, window, is_result=is_result)
            self._bindings[f"{name}_words"] = bound.binding
            self._arguments |= bound.arguments

    def _enter(self, job: Job) -> None:
        device, (_, folds, splits) = self._device, job.grid
        blocks = np.stack(list(job.blocks.values()), axis=1).astype(np.int32)
        self._bindings |= {"blocks": device.upload(blocks), "parts": device.zeros(job.part_bytes)}
        self._arguments |= {
            "first_head": job.heads.start,
            "fold": job.fold,
            "folds": folds,
            "splits": splits,
        }
        if job.block_table is not None:
            page_size = job.problem.k.shape[2]
            pages = job.block_table[job.batch.b, : ceil_div(job.keys.stop, page_size)]
            self._bindings["pages"] = device.upload(pages.astype(np.int32))
            self._arguments |= {
                "first_sequence": job.sequences.start,
                "pages_per_sequence": pages.shape[1],
                "page_size": page_size,
            }
        if dropout := dropout_of(self._inputs):
            self._bindings["dropout_keys"] = device.upload(_dropout_keys(dropout, job))
            self._arguments["dropout_threshold"] = dropout.threshold
            self._arguments["dropout_gain"] = float_bits(dropout.gain)

    def _attend(self, kernel: Kernel, job: Job) -> None:
        for n, run in enumerate(job.runs):
            self._bind((name for name in self._operands if name not in kernels.FINISHING), job, run)
            self._arguments |= {"key_start": run.start, "key_stop": run.stop, "resumes": n}
            self._device.dispatch(kernel, self._bindings, self._arguments, job.grid)

    def _finish(self, kernel: Kernel, job: Job, out: Storage) -> None:
        self._bind(self._operands.keys() & kernels.FINISHING, job, job.keys)
        pieces = job.tiling.block_q * job.tiling.value_quads // out.quads
        grid = (*job.grid[:2], ceil_div(pieces, kernels.FINISH_THREADS))
        self._device.dispatch(kernel, self._bindings, self._arguments, grid)
        for name in self._operands.keys() & ("out", "lse"):
            self._operands[name].bring_back(self._device)

    def _raise_any_fault(self) -> None:
        if not all(bounded.stays_in_range for bounded in self._functions.values()):
            faults = self._device.download(self._bindings["faults"]).view(np.uint32)
            for role, fault in zip(ROLES, faults, strict=False):
                if fault:
                    raise index_error(self._functions[role].function, int(fault) - 1)


def _dropout_keys(dropout: Dropout, job: Job) -> NDArray[np.uint64]:
    """Each row's key takes 64-bit arithmetic, so the host makes them: (blocks, folds, rows)."""
    rows = job.blocks["first_row"][:, None, None] + np.arange(job.tiling.block_q)
    heads = np.array(job.heads[:: job.fold])[:, None] + rows % job.fold
    b, h, i = (
        x.astype(np.uint64) for x in (job.blocks["b"][:, None, None], heads, rows // job.fold)
    )
    with np.errstate(over="ignore"):
        return np.asarray(row_key(np.uint64(dropout.seed), b, h, i, np.uint64))


def report(problem: Problem, tiles: Tiles, target: Target) -> KernelReport:
    """Registers and spills are the driver's choice, which WebGPU does not tell."""
    plan, expressions = WebGpuPlan(problem, tiles, target), kernels.expressions_of(problem)
    tiling, storage = plan.tiling, {name: storage_of(name, it) for name, it in plan.forms.items()}
    widths = [f"{name} {storage[name].width}" for name in storage if name in (*VECTORS, *MASKS)]
    for role, expression in expressions.items():
        for slot, table in enumerate(expression.tables):
            storage[table_name(role, slot)] = table_storage(table.dtype, "cpu", wide=False)
    attend, finish = plan.build(storage, expressions, wide=False)
    return KernelReport(
        backend="webgpu",
        target=target.name,
        kernel=tiling.kernel,
        plan={
            "tiles": f"block_q {tiling.block_q}, block_kv {tiling.block_kv}",
            "threads": str(tiling.threads),
            **_details(tiling, target),
            "vector widths": ", ".join(widths),
        },
        shared_bytes=tiling.workgroup_bytes,
        code={"wgsl": attend.source, "wgsl-finish": finish.source},
    )


def _details(tiling: planner.Tiling, target: Target) -> dict[str, str]:
    halves = [name for name, x in (("q", tiling.q_in_float16), ("k, v", tiling.kv_in_float16)) if x]
    means = "subgroups, if they are that wide" if target.subgroups else "workgroup storage"
    return {
        "storage": f"{tiling.workgroup_bytes:,} of a workgroup's {target.workgroup_bytes:,} bytes",
        "float16 tiles": ", ".join(halves) or "none",
        "reductions": f"over {tiling.lanes} lanes, through {means}",
    }
