"""Exact, fused attention for Python.

The public surface is the names below, `anyattn.distributed`, `anyattn.webgpu`,
`anyattn.workbench`, the modules of `anyattn.integrations` and the command line. Every other module
is private and may change in any release.
"""

import importlib as _importlib
import typing as _typing

from anyattn import masks
from anyattn._api import attention, explain, paged_attention, varlen_attention
from anyattn._api.merging import merge
from anyattn._api.paging import append_to_pages
from anyattn._api.quantising import quantise
from anyattn._backends.protocol import Explanation, Tiles
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr.tables import table
from anyattn._jit.runtime.threads import get_num_threads, set_num_threads

# Tracebacks and pickles show the public names, which stay when a module moves.
for _public in (Explanation, InputError, Tiles, UnsupportedError):
    _public.__module__ = __name__

__version__ = "0.2.0"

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
