"""Fused kernels in WGSL, for Vulkan, Metal and DirectX 12. Importing this does not import wgpu."""

from __future__ import annotations

from importlib.util import find_spec

from anyattn._backends.protocol import COMMON_OPTIONS, Backend, KernelReport, Plan, Tiles
from anyattn._backends.sizes import why_too_long, why_too_wide
from anyattn._problem.model import Problem

DEVICE_NAME = "webgpu"
NEEDS_WGPU = "any call until `pip install 'anyattn[webgpu]'` has been run"


def beyond_limits(problem: Problem) -> str | None:
    if problem.training:
        return "gradients"
    if beyond := why_too_wide(problem) or why_too_long(problem):
        return beyond
    if problem.channel_scales:
        return f"a per-channel {next(iter(problem.channel_scales))}"
    for name in ("score_mod", "mask_mod"):
        expression = getattr(problem.options, name)
        if expression and any(
            it.kind == "double" and it.precision != "loose" for it in expression.nodes
        ):
            return f"float64; {name} computes in it, so convert its operands to float32"
    return None


def plan(problem: Problem, tiles: Tiles) -> Plan:
    from anyattn._backends.webgpu.device import the_device
    from anyattn._backends.webgpu.execution import WebGpuPlan

    return WebGpuPlan(problem, tiles, the_device().target)


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    """The kernel for one of `targets.NAMED`. It needs neither an adapter nor wgpu."""
    from anyattn._backends.webgpu.execution import report
    from anyattn._backends.webgpu.targets import named

    return report(problem, tiles, named(target))


def _why_not_here(device: str) -> str | None:
    if device not in ("cpu", DEVICE_NAME):
        return f"arrays on device {device}"
    return None if find_spec("wgpu") else NEEDS_WGPU


def _device_name(device: str) -> str:
    from anyattn._backends.webgpu.device import the_device

    return the_device().target.name


def _status() -> str:
    if not find_spec("wgpu"):
        return "not installed: pip install 'anyattn[webgpu]'"
    return "installed; the first call looks for a Vulkan, Metal or DirectX 12 adapter"


BACKEND = Backend(
    name="webgpu",
    options=COMMON_OPTIONS | {"score_mod", "dropout_p"},
    beyond_limits=beyond_limits,
    plan=plan,
    inspect=inspect,
    default_for=(DEVICE_NAME,),
    computes_on_host=False,
    why_not_here=_why_not_here,
    array_device=lambda: DEVICE_NAME,
    device_name=_device_name,
    status=_status,
)
