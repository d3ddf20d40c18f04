"""`merge`, one part at a time and on the tensors' own device."""

from __future__ import annotations

import math

import torch


class RunningMerge:
    """An online softmax whose logits are the parts' log-sum-exps. Shapes are `(B, H, S, D)`."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, heads_last: bool
    ) -> None:
        in_memory = (0, 2, 1, 3) if heads_last else (0, 1, 2, 3)
        self._out = torch.empty_permuted(shape, in_memory, dtype=dtype, device=device).zero_()
        self._total = self._out.new_zeros(shape[:3])
        self.peak = self._out.new_full(shape[:3], -math.inf)
        """Each row's highest lse so far."""

    def add(self, out: torch.Tensor, lse: torch.Tensor, rows: slice = slice(None)) -> None:
        kept, added = self._rescale(lse, rows)
        self._out[:, :, rows].mul_(kept[..., None]).addcmul_(out, added[..., None])

    def add_sinks(self, sinks: torch.Tensor) -> None:
        kept, _ = self._rescale(sinks.to(self.peak.dtype)[..., None], slice(None))
        self._out.mul_(kept[..., None])

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._out.div_(self._divisor()[..., None]), self.peak + self._total.log()

    def share(self, lse: torch.Tensor) -> torch.Tensor:
        """The weight in the result of a part with this lse."""
        return _ratio(lse, self.peak) / self._divisor()

    def _rescale(self, lse: torch.Tensor, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Counts one more part, and returns the factors for the sum so far and for that part."""
        old_peak = self.peak[:, :, rows]
        peak = torch.maximum(old_peak, lse)
        kept, added = _ratio(old_peak, peak), _ratio(lse, peak)
        self._total[:, :, rows].mul_(kept).add_(added)
        old_peak.copy_(peak)
        return kept, added

    def _divisor(self) -> torch.Tensor:
        return self._total.masked_fill(self._total == 0, 1)


def _ratio(lse: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    """`exp(lse - peak)`, and zero for a row that has seen nothing."""
    return (lse - peak.masked_fill(peak == -math.inf, 0)).exp()
