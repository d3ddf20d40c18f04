"""Fused kernels for NVIDIA and AMD GPUs, written in Triton. Importing this does not import it."""

from __future__ import annotations

import os
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyattn._backends.protocol import (
    COMMON_OPTIONS,
    Backend,
    KernelReport,
    Plan,
    Tiles,
    why_not_differentiable,
)
from anyattn._backends.sizes import why_too_long, why_too_wide
from anyattn._backends.triton.devices import TARGETS, gpu_of
from anyattn._core.checks import shown
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem.model import Problem

if TYPE_CHECKING:
    from anyattn._backends.triton.standalone import Standalone

MAX_ROWS = 2**31 - 2**16
MAX_KEY_SIZE, MAX_VALUE_SIZE = 576, 512
# NVIDIA's driver, AMD's, and either under Windows' Linux.
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def plan(problem: Problem, tiles: Tiles) -> Plan:
    from anyattn._backends.triton.execution import TritonPlan

    return TritonPlan(problem, tiles, gpu_of(problem.q.device))


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    """Needs no GPU. The default target is sm_90."""
    if target is not None and target not in TARGETS:
        raise InputError(f"target must be one of {', '.join(TARGETS)}; got {shown(target)}")
    _check_can_compile(problem)
    from anyattn._backends.triton.inspection import report

    return report(problem, tiles, TARGETS[target or "sm_90"])


def standalone_kernel(problem: Problem, tiles: Tiles, target: str) -> Standalone:
    """For a host that launches it through NVIDIA's driver. Needs no GPU."""
    targets = [name for name, gpu in TARGETS.items() if gpu.platform == "cuda"]
    if target not in targets:
        raise InputError(f"target must be one of {', '.join(targets)}; got {shown(target)}")
    _check_can_compile(problem)
    from anyattn._backends.triton.standalone import standalone

    return standalone(problem, tiles, TARGETS[target])


def _check_can_compile(problem: Problem) -> None:
    if missing := beyond_limits(problem) or _why_not_compiling():
        raise UnsupportedError(f'the "triton" back end does not support {missing}')


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _is_installed() -> bool:
    return bool(find_spec("triton") and find_spec("torch"))


def _why_not_here(device: str) -> str | None:
    if not device.startswith("cuda:"):
        return "arrays in host memory" if device == "cpu" else f"arrays on device {device}"
    if missing := _why_not_compiling():
        return missing
    if _array_device() == "cpu":
        return f"arrays on device {device}, since PyTorch finds no GPU"
    return None


def _why_not_compiling() -> str | None:
    if not _is_installed():
        return "any call until `pip install 'anyattn[triton]'` has been run"
    # Triton's interpreter gets bfloat16 and float8 wrong, and says nothing.
    return "any call while TRITON_INTERPRET=1" if _is_interpreted() else None


def beyond_limits(problem: Problem) -> str | None:
    if beyond := why_too_wide(problem, MAX_KEY_SIZE) or why_too_long(problem):
        return beyond
    if problem.value_size > MAX_VALUE_SIZE:
        return f"values with head sizes above {MAX_VALUE_SIZE}"
    if problem.training and (beyond := why_too_wide(problem)):
        return f"gradients with {beyond}"
    if (problem.q.shape[0] * problem.q.shape[2] + problem.batch) * problem.heads > MAX_ROWS:
        return f"more than {MAX_ROWS:,} rows in the result"
    for form in (*problem.forms.values(), problem.out):
        if any(stride % form.dtype.size for stride in form.strides):
            return "misaligned arrays"
    if problem.training and problem.channel_scales:
        return f"gradients with a per-channel {next(iter(problem.channel_scales))}"
    return why_not_differentiable(problem)


def _array_device() -> str:
    if not find_spec("torch"):
        return "cpu"
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"


def _device_name(device: str) -> str:
    return f"{gpu_of(device)} with {gpu_of(device).multiprocessors} multiprocessors"


def _status() -> str:
    if not _is_installed():
        return "not installed: pip install 'anyattn[triton]'"
    if _is_interpreted():
        return "unusable while TRITON_INTERPRET=1"
    if version("torch").endswith("+cpu"):
        return "only for `anyattn inspect`: install a PyTorch built for CUDA or ROCm"
    if not any(map(os.path.exists, _DRIVERS)):
        return "only for `anyattn inspect`: no NVIDIA or AMD driver was found"
    return "usable on CUDA and ROCm tensors"


BACKEND = Backend(
    name="triton",
    options=COMMON_OPTIONS | {"score_mod", "dropout_p", "kv_indices"},
    beyond_limits=beyond_limits,
    plan=plan,
    inspect=inspect,
    default_for=("cuda",),
    computes_on_host=False,
    keeps_unchecked=True,
    why_not_here=_why_not_here,
    array_device=_array_device,
    device_name=_device_name,
    status=_status,
)
