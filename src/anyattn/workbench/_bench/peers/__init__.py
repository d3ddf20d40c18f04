"""Other libraries' attention. Each is optional, and imported only when it is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Collection

from anyattn._core.errors import UnsupportedError
from anyattn._problem.cases import (
    CUDNN,
    FLASH_ATTENTION,
    FLEX_ATTENTION,
    ONNX_RUNTIME,
    ONNX_RUNTIME_GQA,
    OPENVINO,
    OPENVINO_PAGED,
    PYTORCH,
)
from anyattn.workbench._bench.contenders import Library

# Each library's module, and the function there that gives its contenders.
_MODULES = {
    PYTORCH: ("pytorch", "contenders"),
    ONNX_RUNTIME: ("onnx_runtime", "contenders"),
    OPENVINO: ("open_vino", "contenders"),
    ONNX_RUNTIME_GQA: ("onnx_runtime_gqa", "contenders"),
    OPENVINO_PAGED: ("open_vino_paged", "contenders"),
    FLEX_ATTENTION: ("flex_attention", "contenders"),
    FLASH_ATTENTION: ("pytorch", "flash_contenders"),
    CUDNN: ("pytorch", "cudnn_contenders"),
}


def load_peers(wanted: Collection[str]) -> tuple[list[Library], dict[str, str]]:
    """The wanted peers that load, and for each of the others the reason why not."""
    peers, missing = [], {}
    for name, (module_name, function) in _MODULES.items():
        if name not in wanted:
            continue
        try:
            module = importlib.import_module(f"{__name__}.{module_name}")
            if hasattr(module, "check_available"):
                module.check_available()
        except ModuleNotFoundError as error:
            missing[name] = f"{error.name} is not installed (pip install 'anyattn[peers]')"
        except UnsupportedError as error:
            missing[name] = str(error)
        except Exception as error:  # A broken install can raise anything.
            missing[name] = f"it fails to load: {' '.join(str(error).split())}"
        else:
            peers.append(Library(name, module.VERSION, getattr(module, function)))
    return peers, missing
