"""The GPUs that kernels are planned for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple


class Gpu(NamedTuple):
    platform: str
    """Triton's name for it, "cuda" or "hip", or "interpreter"."""
    architecture: int | str
    warp_size: int
    multiprocessors: int
    shared_bytes: int
    """The most that one program may use."""

    def __str__(self) -> str:
        return f"sm_{self.architecture}" if self.platform == "cuda" else str(self.architecture)

    def is_nvidia_from(self, capability: int) -> bool:
        return self.platform == "cuda" and int(self.architecture) >= capability


INTERPRETER = Gpu("interpreter", "Triton's interpreter", 32, 4, 1 << 30)
TARGETS = {
    "sm_80": Gpu("cuda", 80, 32, 108, 166912),
    "sm_90": Gpu("cuda", 90, 32, 132, 232448),
    "sm_100": Gpu("cuda", 100, 32, 148, 232448),
    "gfx942": Gpu("hip", "gfx942", 64, 304, 65536),
}
"""The A100, H100, B200 and MI300X, for which kernels can be compiled anywhere."""


@cache
def gpu_of(device: str) -> Gpu:
    import torch
    import triton

    if device == "cpu":
        return INTERPRETER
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
