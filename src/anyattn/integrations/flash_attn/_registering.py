"""Stands in for FlashAttention's packages, for `import` and for `importlib.metadata`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from anyattn._core.errors import UnsupportedError
from anyattn.integrations.flash_attn import _transformers

_OURS = "anyattn.integrations"
_PARTS = (
    "",
    ".bert_padding",
    ".layers",
    ".layers.rotary",
    ".ops",
    ".ops.triton",
    ".ops.triton.rotary",
)
_PASSES = [
    f"{wrapped}_flash_attn{packed}_{direction}"
    for wrapped in ("", "_wrapped")
    for packed in ("", "_varlen")
    for direction in ("forward", "backward")
]
"""Private functions that libraries import as they start, and call only for rare features."""

_VERSION_3 = module_from_spec(ModuleSpec("flash_attn_3", None, is_package=True))
"""The package by which libraries tell that FlashAttention 3 is installed."""


def register() -> None:
    """Makes `flash_attn` and `flash_attn_interface` ours for the rest of the process."""
    names = [*(f"flash_attn{part}" for part in _PARTS), "flash_attn_interface"]
    modules = {name: import_module(f"{_OURS}.{name}") for name in names}
    second, third = modules["flash_attn"], modules["flash_attn_interface"]
    modules |= {
        "flash_attn.flash_attn_interface": second,
        "flash_attn_3": _VERSION_3,
        "flash_attn_3.flash_attn_interface": third,
    }
    for name, ours in modules.items():
        if sys.modules.get(name) not in (None, ours):
            raise UnsupportedError(
                f"another {name} is imported already, and its users would keep it; "
                f"call register() before anything imports {name}"
            )
    sys.modules.update(modules)
    for package, interface in ((second, second), (_VERSION_3, third)):
        vars(package).update(flash_attn_interface=interface, __version__=interface.__version__)
        vars(interface).update({name: _refusal(name) for name in _PASSES})
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _transformers.adapt()


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(
            f"{name} is private to FlashAttention, and anyattn lacks it; call flash_attn_func or "
            "flash_attn_varlen_func, or anyattn.distributed for attention across ranks"
        )

    return refuse


class _Distribution(metadata.Distribution):
    def __init__(self, name: str, modules: tuple[str, ...]) -> None:
        version = sys.modules[modules[0]].__version__
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: anyattn, standing in for FlashAttention\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(metadata.DistributionFinder):
    def __init__(self) -> None:
        self._distributions = {
            "flash_attn": _Distribution("flash_attn", ("flash_attn",)),
            "flash_attn_3": _Distribution("flash_attn_3", ("flash_attn_interface", "flash_attn_3")),
        }

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        for name, distribution in self._distributions.items():
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield distribution

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Adapts transformers as it loads, since importing it here would take seconds."""
        spec = PathFinder.find_spec(name, path) if name in _transformers.MODULES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _transformers.adapt()

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec
