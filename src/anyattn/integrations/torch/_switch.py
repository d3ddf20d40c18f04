"""Which switch is on in each thread, and what became of its calls."""

from __future__ import annotations

import threading
import warnings
from typing import Any

from anyattn._core.checks import flag

_LOCK = threading.Lock()


class Switch:
    """Counts the calls of PyTorch's attention, outside `torch.compile`.

    Attributes:
        calls: Those that anyattn computed.
        missed: Those that it could not take, and left to PyTorch. Each reason warns once.
    """

    def __init__(self, *, drop_weights: bool = False) -> None:
        self.drop_weights = flag("drop_weights", drop_weights)
        self.calls = self.missed = 0
        self._reasons: set[str] = set()


def count_call(switch: Switch) -> None:
    with _LOCK:
        switch.calls += 1


def count_miss(switch: Switch, reason: str, *, is_traced: bool = False) -> None:
    with _LOCK:
        switch.missed += not is_traced
        is_new = reason not in switch._reasons
        switch._reasons.add(reason)
    if is_new:
        warnings.warn(f"anyattn left a call to PyTorch's attention: {reason}", stacklevel=1)


class _Thread(threading.local):
    installed: Switch | None = None
    """Set on the class, so that every thread has it."""

    def __init__(self) -> None:
        self.blocks: list[Switch] = []
        self.autograd_settings: list[Any] = []
        """What each open block changed, and restores as it closes."""

    @property
    def switch(self) -> Switch | None:
        return self.blocks[-1] if self.blocks else self.installed

    @property
    def tag(self) -> str:
        """All that a compiled graph depends on."""
        switch = self.switch
        return "" if switch is None else f"+anyattn{switch.drop_weights:d}"


thread = _Thread()
