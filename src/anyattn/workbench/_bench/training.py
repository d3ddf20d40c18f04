"""A workload that is run forward and backward, through PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import anyattn
from anyattn.workbench._bench.workload import Workload, aligned

Step = Callable[[], Sequence[torch.Tensor]]
"""Gives the output and the gradients of q, k and v."""


@dataclass(frozen=True)
class TrainingStep(Workload):
    grad_out: NDArray[Any]

    def tensors(self) -> list[torch.Tensor]:
        return [torch.from_numpy(array) for array in (self.q, self.k, self.v, self.grad_out)]

    def through(self, attend: Callable[..., torch.Tensor]) -> Step:
        return step_of(attend, self.tensors())

    def call(self) -> Step:
        return self.through(partial(anyattn.attention, **self.options))

    def exact(self, backend: str = "reference") -> NDArray[np.float64]:
        attend = partial(anyattn.attention, **self.options, backend=backend)
        return self.as_array(step_of(attend, [tensor.double() for tensor in self.tensors()])())

    def as_array(self, result: Sequence[torch.Tensor]) -> NDArray[Any]:
        """End to end. The four are of like size, so an error in one shows in the whole."""
        return torch.cat([tensor.detach().flatten() for tensor in result]).numpy()

    def flops_and_bytes(self) -> tuple[int, int]:
        flops, size = super().flops_and_bytes()
        head_size, value_size = self.q.shape[3], self.v.shape[3]
        # Backward has the scores, dQ and dK over one head size, and dP and dV over the other.
        backward = flops // (head_size + value_size) * (3 * head_size + 2 * value_size)
        # It also reads each tensor again, and moves a gradient of the same size.
        return flops + backward, 3 * size


def training_step(plain: Workload) -> TrainingStep:
    shape = (*plain.q.shape[:3], plain.v.shape[3])
    grad_out = aligned(np.random.default_rng(1).standard_normal(shape, np.float32), plain.q.dtype)
    return TrainingStep(plain.q, plain.k, plain.v, plain.options, grad_out)


def step_of(attend: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]) -> Step:
    """`tensors` are q, k, v and the output's gradient."""
    *inputs, grad_out = tensors
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step() -> Sequence[torch.Tensor]:
        out = attend(*leaves)
        return (out, *torch.autograd.grad(out, leaves, grad_out))

    return step
