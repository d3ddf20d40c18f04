"""`anyattn info`."""

from __future__ import annotations

import argparse
import os
import platform
from importlib import metadata

import anyattn
from anyattn._backends.dispatch import BACKENDS, backend_name
from anyattn._backends.records import store
from anyattn._cli.text import print_rows
from anyattn._jit import cache
from anyattn._jit.runtime.threads import usable_processors
from anyattn._jit.target import host_target
from anyattn._problem.validate import validate
from anyattn.workbench._bench.budget import PILOT

HELP = "show the processor, threads, kernel cache, back ends and versions"

_REQUIRED = ("numpy", "ml_dtypes", "llvmlite", "safetensors")
_OPTIONAL = (
    "torch", "triton", "wgpu", "iree-base-compiler", "jax", "transformers", "onnx", "max",
    "matplotlib", "onnxruntime", "openvino",
)  # fmt: skip
# NVIDIA's driver, AMD's, and either under Windows' Linux.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def execute(options: argparse.Namespace) -> int:
    target = host_target()
    default = backend_name(None)
    threads = f"{anyattn.get_num_threads()} (usable processors: {usable_processors()})"
    if os.environ.get("ANYATTN_NUM_THREADS", "").strip():
        threads += ", set by ANYATTN_NUM_THREADS"
    print_rows(
        {
            "anyattn": anyattn.__version__,
            "processor": f"{target.cpu}, {target.triple}",
            "target": f"{target.name}, {target.registers} registers "
            f"of {8 * target.vector_bytes} bits",
            "threads": threads,
            "cache": cache.describe(),
            "tuning records": _records(),
            "back ends": ", ".join(f"{it} (default)" if it == default else it for it in BACKENDS),
            **{f"  {name}": _state(name) for name in BACKENDS},
            "python": f"{platform.python_version()} on {platform.system()}",
            "requires": _versions(_REQUIRED),
            "optional": _versions(_OPTIONAL) or "none installed",
        }
    )
    return 0


def _records() -> str:
    records = store.read()
    return f"{len(records)} in {store.path()}" if records else "none"


def _state(backend: str) -> str:
    """As far as it can be told without importing the back end's packages, which takes seconds."""
    on_gpu = backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1"
    if BACKENDS[backend].why_unsupported(validate(PILOT.request("cuda:0" if on_gpu else "cpu"))):
        return f"not installed: pip install 'anyattn[{backend}]'"
    if on_gpu and (_version("torch") or "").endswith("+cpu"):
        return "only for `anyattn inspect`: install a PyTorch built for CUDA or ROCm"
    if on_gpu and not any(map(os.path.exists, _GPU_DRIVERS)):
        return "only for `anyattn inspect`: no NVIDIA or AMD driver was found"
    if backend == "triton":
        return "usable on CUDA and ROCm tensors" if on_gpu else "usable, under the interpreter"
    if backend == "webgpu":
        return "installed; the first call looks for a Vulkan, Metal or DirectX 12 adapter"
    return "usable"


def _versions(packages: tuple[str, ...]) -> str:
    """Read from the packages' records: importing them is slow, and some report home."""
    return ", ".join(f"{name} {version}" for name in packages if (version := _version(name)))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
