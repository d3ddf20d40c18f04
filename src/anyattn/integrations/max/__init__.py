"""Attention as a custom op of a Modular MAX graph."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from anyattn._backends.protocol import Tiles
from anyattn._core.checks import Window

if TYPE_CHECKING:
    from max.graph import TensorValue

__all__ = ["fused_attention"]


def fused_attention(
    q: TensorValue,
    k: TensorValue,
    v: TensorValue,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    layout: str = "bhsd",
    tiles: Tiles | None = None,
    via_host: bool = False,
) -> TensorValue:
    """Adds attention to the graph that is being built. The options are `anyattn.attention`'s.

    The kernel runs where the tensors are: on the CPU or an NVIDIA GPU. With `via_host`, they are
    copied to the host, and the result goes to q's device.
    """
    # Building the op starts Modular's compiler, which would otherwise report on its use.
    os.environ.setdefault("MODULAR_TELEMETRY_ENABLED", "false")
    os.environ.setdefault("MODULAR_CRASH_REPORTING_ENABLED", "false")
    try:
        from anyattn.integrations.max._graph import add_attention
    except ImportError as error:
        raise ImportError(
            f"this integration needs MAX and Mojo ({error}); "
            'install them with: pip install "anyattn[max]"'
        ) from error
    return add_attention({"q": q, "k": k, "v": v}, scale, causal, window, layout, tiles, via_host)
