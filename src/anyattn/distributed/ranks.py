"""A process group, with only the operations that both gloo and NCCL have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from anyattn._core.checks import shown
from anyattn._core.errors import InputError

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
