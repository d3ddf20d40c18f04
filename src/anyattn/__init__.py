"""Exact, fused attention for Python.

The public surface is the names below, `anyattn.distributed`, `anyattn.webgpu`,
`anyattn.workbench`, the modules of `anyattn.integrations` and the command line. Every other module
is private and may change in any release.
"""

import importlib as _importlib
import typing as _typing

from anyattn import masks
from anyattn.api import attention, explain, paged_attention, varlen_attention
from anyattn.backends.protocol import Explanation, Tiles
from anyattn.errors import InputError, UnsupportedError
from anyattn.expr.tables import table
from anyattn.merging import merge
from anyattn.paging import append_to_pages
from anyattn.quantising import quantise
from anyattn.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "InputError",
    "Tiles",
    "UnsupportedError",
    "append_to_pages",
    "attention",
    "explain",
    "get_num_threads",
    "masks",
    "merge",
    "paged_attention",
    "quantise",
    "set_num_threads",
    "table",
    "varlen_attention",
]

if _typing.TYPE_CHECKING:
    from anyattn import distributed as distributed
    from anyattn import integrations as integrations
    from anyattn import webgpu as webgpu
    from anyattn import workbench as workbench
else:

    def __getattr__(name: str) -> object:
        # These wait until they are asked for: the first imports PyTorch.
        if name in ("distributed", "integrations", "webgpu", "workbench"):
            return _importlib.import_module(f"anyattn.{name}")
        raise AttributeError(f"module 'anyattn' has no attribute {name!r}")
