"""A process group, with only the operations that both gloo and NCCL have.

`agree` opens every collective call, so that all ranks go ahead or all raise.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from anyattn._core.checks import shown
from anyattn._core.errors import InputError, UnsupportedError

Message = tuple[int, torch.Tensor]
"""The other rank, and a contiguous tensor."""


class Transfer(NamedTuple):
    works: list[dist.Work]
    operations: list[dist.P2POp]
    """Keeps the tensors alive."""

    def wait(self) -> None:
        while self.works:
            self.works.pop(0).wait()
        self.operations.clear()


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise InputError(
                "group needs a process group; call torch.distributed.init_process_group first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(
                f"group must be None or a process group that has this rank, got {shown(group)}"
            )
        self._group = group
        self._global_ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    @property
    def device(self) -> torch.device:
        """Where messages that belong to no tensor go. NCCL cannot send host memory."""
        if "nccl" in dist.get_backend(self._group) and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor of this shape. It goes as bytes, since gloo lacks some dtypes."""
        own = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        own.view(tensor.shape).copy_(tensor)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        if own.numel():
            as_bytes = [part.view(torch.uint8) for part in parts]
            dist.all_gather(as_bytes, own.view(torch.uint8), self._group)
        return [part.view(tensor.shape) for part in parts]

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        """Ranks count around the ring. NCCL has no tags, so messages pair up by order alone."""
        operations = [
            dist.P2POp(operation, tensor, self._global_ranks[rank % self.size], self._group)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in messages
            if tensor.numel()
        ]
        return Transfer(dist.batch_isend_irecv(operations) if operations else [], operations)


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


def agree(
    ranks: Ranks, function: str, check: Callable[[], tuple[Checked, Proposal]]
) -> tuple[Checked, list[tuple[int, ...]]]:
    """Runs this rank's `check`, and compares what comes of it with the other ranks'.

    Returns what was checked, and each of the proposal's numbers on every rank.
    """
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
    return checked, list(zip(*(message["numbers"] for message in messages), strict=True))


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
