"""Opens every collective call, so that all ranks go ahead or all raise."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from anyattn._core.errors import InputError, UnsupportedError
from anyattn.distributed.ranks import Ranks

# One size for every message, so that a single collective does, whatever the ranks have called.
_MESSAGE_BYTES = 2048
_LONGEST_TERM = 60
_LONGEST_ERROR = 600

Checked = TypeVar("Checked")


class Proposal(NamedTuple):
    terms: Mapping[str, object]
    """What must print the same on every rank."""
    numbers: tuple[int, ...] = ()
    """What may differ, for the others to know."""


class Agreed(Generic[Checked]):
    def __init__(self, checked: Checked, numbers: list[list[int]]) -> None:
        self.checked = checked
        self.numbers: list[tuple[int, ...]] = list(zip(*numbers, strict=True))
        """Each of the proposal's numbers, on every rank."""


def agree(
    ranks: Ranks, function: str, check: Callable[[], tuple[Checked, Proposal]]
) -> Agreed[Checked]:
    """Runs this rank's `check`, and compares what comes of it with the other ranks'."""
    try:
        checked, proposal = check()
    except Exception as error:
        text = f"{type(error).__name__}: {error}".encode("ascii", "replace").decode()
        unsupported = isinstance(error, UnsupportedError)
        _exchange(ranks, {"error": text[:_LONGEST_ERROR], "unsupported": unsupported})
        raise
    terms = {"the call": function, **proposal.terms}
    shortened = {name: _shortened(str(value)) for name, value in terms.items()}
    messages = _exchange(ranks, {"terms": shortened, "numbers": proposal.numbers})
    for rank, message in enumerate(messages):
        if "error" in message:
            kind = UnsupportedError if message["unsupported"] else InputError
            raise kind(f"{function} stopped because rank {rank} raised {message['error']}")
    for name in terms:
        values = [message["terms"][name] for message in messages]
        if len(set(values)) > 1:
            raise InputError(f"the ranks disagree on {name}: {_who_has_what(values)}")
    return Agreed(checked, [message["numbers"] for message in messages])


def _exchange(ranks: Ranks, message: dict[str, Any]) -> list[dict[str, Any]]:
    text = bytearray(json.dumps(message).encode().ljust(_MESSAGE_BYTES))
    assert len(text) == _MESSAGE_BYTES
    parts = ranks.all_gather(torch.frombuffer(text, dtype=torch.uint8).to(ranks.device))
    return [json.loads(row.tobytes()) for row in torch.stack(parts).cpu().numpy()]


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TERM:
        return text
    return f"{text[:28]}... (checksum {hashlib.sha256(text.encode()).hexdigest()[:16]})"


def _who_has_what(values: list[str]) -> str:
    holders: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(str(rank))
    return "; ".join(
        f"{value} on rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
        for value, ranks in holders.items()
    )
