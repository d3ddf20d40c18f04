"""`anyattn info`."""

from __future__ import annotations

import argparse
import os
import platform
from importlib import metadata

import anyattn
from anyattn._backends.dispatch import BACKENDS, backend_name
from anyattn._backends.records import store
from anyattn._cli.common import print_rows
from anyattn._jit import cache
from anyattn._jit.runtime.threads import usable_cores
from anyattn._jit.target import host_target

HELP = "show the processor, threads, kernel cache, back ends and versions"

_REQUIRED = ("numpy", "ml_dtypes", "llvmlite", "safetensors")
_OPTIONAL = (
    "torch", "triton", "wgpu", "iree-base-compiler", "jax", "transformers", "onnx", "max",
    "matplotlib", "onnxruntime", "openvino",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def execute(options: argparse.Namespace) -> int:
    target = host_target()
    default = backend_name(None)
    threads = f"{anyattn.get_num_threads()} (usable cores: {usable_cores()})"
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
            **{f"  {name}": it.status() for name, it in BACKENDS.items()},
            "python": f"{platform.python_version()} on {platform.system()}",
            "requires": _versions(_REQUIRED),
            "optional": _versions(_OPTIONAL) or "none installed",
        }
    )
    return 0


def _records() -> str:
    records = store.read()
    return f"{len(records)} in {store.path()}" if records else "none"


def _versions(packages: tuple[str, ...]) -> str:
    """Read from the packages' records: importing them is slow, and some report home."""
    return ", ".join(f"{name} {version}" for name in packages if (version := _version(name)))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
