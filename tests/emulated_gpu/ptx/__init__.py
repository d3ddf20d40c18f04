"""Runs the PTX that Triton emits for sm_80 and sm_90 on the CPU, with NumPy across the threads.

Every access is checked for bounds and alignment, and memory starts out full of NaN. Asynchronous
work is done as it is issued, so most races do not show. To add an instruction, write a function
under `@instruction` in the module of its kind.
"""

from emulated_gpu.ptx import arithmetic, matrices, memory, tensor_copies, warps  # noqa: F401
from emulated_gpu.ptx.parsing import parse
from emulated_gpu.ptx.scheduling import launch
from emulated_gpu.ptx.threads import Fault

__all__ = ["Fault", "launch", "parse"]
