"""Plans a call as usual, but writes down its dispatches for another host to replay."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from anyattn._backends.protocol import Tiles
from anyattn._backends.webgpu import kernels
from anyattn._backends.webgpu.device import Binding, padded
from anyattn._backends.webgpu.execution import Call, WebGpuPlan
from anyattn._backends.webgpu.operands import Allocation, storage_of
from anyattn._backends.webgpu.source import Kernel
from anyattn._backends.webgpu.targets import Target
from anyattn._core.arrays import Array
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments


class _Recorder:
    """Stands in for the device. A binding's buffer is a name."""

    def __init__(self, module: Kernel) -> None:
        self._module = module
        self._tables: dict[bytes, str] = {}
        self.buffers: dict[str, dict[str, Any]] = {}
        self.dispatches: list[dict[str, Any]] = []

    def zeros(self, size: int) -> Binding:
        """Only `parts` comes from here. Each job writes it before reading, so they share one."""
        most = max(padded(size), self.buffers.get("parts", {}).get("bytes", 0))
        self.buffers["parts"] = {"role": "scratch", "bytes": most}
        return Binding("parts", 0, padded(size))

    def upload(self, values: NDArray[Any]) -> Binding:
        name = self._tables.setdefault(values.tobytes(), f"blocks{len(self._tables)}")
        size, words = padded(values.nbytes), values.view("u4").ravel().tolist()
        self.buffers[name] = {"role": "constant", "bytes": size, "words": words}
        return Binding(name, 0, size)

    def dispatch(
        self,
        kernel: Kernel,
        bindings: Mapping[str, Binding],
        arguments: Mapping[str, int],
        grid: tuple[int, int, int],
    ) -> None:
        numbers = {it.name: n for n, it in enumerate(self._module.buffers, 1)}
        own = {name: arguments[name] for name in kernel.arguments if name in arguments}
        unused = {name: 0 for name in self._module.arguments if name not in kernel.arguments}
        self.dispatches.append(
            {
                "entry_point": kernel.entry_point,
                "workgroups": grid,
                "arguments": self._module.words(unused | own),
                "bindings": [
                    {"binding": numbers[it.name], **bindings[it.name]._asdict()}
                    for it in kernel.buffers
                ],
            }
        )


def recorded(problem: Problem, tiles: Tiles, target: Target) -> tuple[str, dict[str, Any]]:
    """One shader with both kernels, and its launch. The problem has only q, k, v and a mask."""
    plan = WebGpuPlan(problem, tiles, target)
    storage = {name: storage_of(name, form) for name, form in plan.forms.items()}
    module = kernels.both_kernels(plan.spec(storage, {}, wide=False), storage["out"])
    recorder, arrays = _Recorder(module), {}
    for name, form in plan.forms.items():
        stored = form.without_repeats()
        size = padded(stored.span())
        recorder.buffers[name] = {
            "role": "output" if name == "out" else "input",
            "bytes": size,
            "dtype": form.dtype.name,
            "shape": stored.shape,
            "vector_width": storage[name].width,
        }
        owner = SimpleNamespace(_allocation=Allocation(Binding(name, 0, size)))
        arrays[name] = Array(form, owner._allocation.address, owner)
    out = arrays.pop("out")
    Call(plan, Arguments(**arrays), {"out": out, "lse": None}, recorder).run()
    tiling = plan.tiling
    features = {"shader-f16": "enable f16;" in module.source, "subgroups": target.subgroups}
    return module.source, {
        "kernel": tiling.kernel,
        "tiles": {"block_q": tiling.block_q, "block_kv": tiling.block_kv},
        "required_features": [name for name, is_used in features.items() if is_used],
        "required_limits": {
            "maxComputeWorkgroupStorageSize": tiling.workgroup_bytes,
            "maxComputeInvocationsPerWorkgroup": max(tiling.threads, kernels.FINISH_THREADS),
            "maxStorageBufferBindingSize": max(
                it["size"] for each in recorder.dispatches for it in each["bindings"]
            ),
            "maxBufferSize": max(it["bytes"] for it in recorder.buffers.values()),
        },
        "workgroup_sizes": {"attend": tiling.threads, "finish": kernels.FINISH_THREADS},
        "argument_names": module.arguments,
        "bindings": [
            {"binding": 0, "name": "args", "type": "uniform"},
            *(
                {"binding": n, "name": it.name, "type": it.binding_type}
                for n, it in enumerate(module.buffers, 1)
            ),
        ],
        "buffers": recorder.buffers,
        "dispatches": recorder.dispatches,
    }
