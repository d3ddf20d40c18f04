"""Lets transformers use FlashAttention's interface without a GPU.

It has no setting for that, so its checks are replaced. A name that a release lacks is passed over,
and the loader then raises its own error about the missing GPU.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from anyattn._core.errors import UnsupportedError

MODULES = _CHECKS, _LOADER = "transformers.utils.import_utils", "transformers.modeling_utils"
"""`adapt` must run after each of these is imported."""

_PACKAGES = {"flash_attn": ["flash_attn"], "flash_attn_interface": ["flash_attn_3"]}
_VERSIONS = (2, 3)


def adapt() -> None:
    """Changes the modules that are imported so far. Safe to call again."""
    if checks := sys.modules.get(_CHECKS):
        _forget_absence(vars(checks))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "transformers" and module is not None:
            _declare_available(vars(module))
    if loader := sys.modules.get(_LOADER):
        _adapt_loader(loader)


def _is_available(*arguments: Any, **keywords: Any) -> bool:
    return True


def _forget_absence(checks: dict[str, Any]) -> None:
    checks.get("PACKAGE_DISTRIBUTION_MAPPING", {}).update(_PACKAGES)
    for name, check in checks.items():
        if name.startswith(("is_flash_attn", "_package_dist")) and hasattr(check, "cache_clear"):
            check.cache_clear()


def _declare_available(names: dict[str, Any]) -> None:
    for version in _VERSIONS:
        if (check := f"is_flash_attn_{version}_available") in names:
            names[check] = _is_available
        if row := names.get("FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).get(version):
            row["general_availability_check"] = _is_available


def _adapt_loader(loader: Any) -> None:
    model, functions = (vars(loader).get(n) for n in ("PreTrainedModel", "AttentionInterface"))
    for infix in ("", "_2", "_3"):
        vet = getattr(model, name := f"_flash_attn{infix}_can_dispatch", None)
        if vet and not hasattr(vet, "_anyattn"):
            setattr(model, name, _on_any_device(vet))
    for version in _VERSIONS if functions else ():
        forward = loader.AttentionInterface().get(name := f"flash_attention_{version}")
        if forward and not hasattr(forward, "_anyattn"):
            loader.AttentionInterface.register(name, _refusing_sinks(forward))


def _on_any_device(vet: Callable[..., Any]) -> Callable[..., Any]:
    """The check of a model that is being built is the same, but for its parameters' device."""
    signature = inspect.signature(vet)

    @wraps(vet)
    def vet_as_if_new(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        call.arguments["is_init_check"] = True
        return vet(*call.args, **call.kwargs)

    vars(vet_as_if_new)["_anyattn"] = True
    return vet_as_if_new


def _refusing_sinks(forward: Callable[..., Any]) -> Callable[..., Any]:
    """transformers would leave out the sinks, since FlashAttention has no argument for them."""

    @wraps(forward)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("s_aux") is not None:
            raise UnsupportedError(
                "this model has attention sinks, and FlashAttention's interface has none; call "
                'anyattn.integrations.transformers.register() and use attn_implementation="anyattn"'
            )
        return forward(*arguments, **keywords)

    vars(checked)["_anyattn"] = True
    return checked
