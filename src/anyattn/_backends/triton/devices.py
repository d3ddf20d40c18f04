"""The GPUs that kernels are planned for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple


class Gpu(NamedTuple):
    platform: str
    """Triton's name for it, "cuda" or "hip"."""
    architecture: int | str
    warp_size: int
    multiprocessors: int
    shared_bytes: int
    """The most that one program may use."""

    def __str__(self) -> str:
        return f"sm_{self.architecture}" if self.platform == "cuda" else str(self.architecture)

    def is_nvidia_from(self, capability: int) -> bool:
        return self.platform == "cuda" and int(self.architecture) >= capability


TARGETS = {
    "sm_75": Gpu("cuda", 75, 32, 40, 65536),
    "sm_80": Gpu("cuda", 80, 32, 108, 166912),
    "sm_86": Gpu("cuda", 86, 32, 82, 101376),
    "sm_89": Gpu("cuda", 89, 32, 128, 101376),
    "sm_90": Gpu("cuda", 90, 32, 132, 232448),
    "sm_100": Gpu("cuda", 100, 32, 148, 232448),
    "sm_120": Gpu("cuda", 120, 32, 170, 101376),
    "gfx942": Gpu("hip", "gfx942", 64, 304, 65536),
    "gfx1100": Gpu("hip", "gfx1100", 32, 96, 65536),
}
"""Those for which kernels can be compiled anywhere. In order, the figures are those of a T4, A100,
RTX 3090, RTX 4090, H100, B200, RTX 5090, MI300X and RX 7900 XTX."""


@cache
def gpu_of(device: str) -> Gpu:
    import torch
    import triton

    index = torch.device(device).index
    driver = triton.runtime.driver.active
    with torch.cuda.device(index):
        target = driver.get_current_target()
    limits = driver.utils.get_device_properties(index)
    return Gpu(
        target.backend,
        target.arch,
        target.warp_size,
        limits["multiprocessor_count"],
        limits["max_shared_mem"],
    )
