"""Other libraries' attention. Each is optional, and imported only when it is asked for."""

from __future__ import annotations

import importlib

from anyattn.bench.contenders import Library

_MODULES = {"PyTorch": "pytorch", "ONNX Runtime": "onnx_runtime", "OpenVINO": "open_vino"}


def load_peers() -> tuple[list[Library], dict[str, str]]:
    """The peers that load, and for each of the others the reason why not."""
    peers, missing = [], {}
    for name, module_name in _MODULES.items():
        try:
            module = importlib.import_module(f"{__name__}.{module_name}")
        except ModuleNotFoundError as error:
            missing[name] = f"{error.name} is not installed (pip install 'anyattn[peers]')"
        except Exception as error:  # A broken install can raise anything.
            missing[name] = f"it fails to load: {' '.join(str(error).split())}"
        else:
            peers.append(Library(name, module.VERSION, module.contenders))
    return peers, missing
