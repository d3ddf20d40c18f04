"""Two NVIDIA GPUs for a machine that has none: `cuda:0` is an H100 and `cuda:1` an A100.

Triton's real compiler and launcher run, on top of three stand-ins:

| Module | Stands in for |
| --- | --- |
| `driver`, `libcuda.c` | NVIDIA's driver |
| `ptx` | The GPU. It runs the PTX that a cubin was assembled from |
| `tensors`, `runtime` | CUDA tensors, and `torch.cuda` |

Tests use `with emulated_gpu.installed():`. To give the GPUs to another program, and to all the
Python processes that it starts, run `PYTHONPATH=tests python -m emulated_gpu COMMAND...`.
"""

from contextlib import ExitStack, contextmanager

DEVICES = {"sm_90": 0, "sm_80": 1}


@contextmanager
def installed(architecture="sm_90"):
    """Makes that GPU the current device. Its tensors work only on the calling thread."""
    import torch

    from emulated_gpu import driver, runtime, tensors

    with ExitStack() as stack:
        is_nested = torch.cuda.current_device is runtime.index_of
        for part in () if is_nested else (driver, runtime, tensors):
            stack.enter_context(part.installed())
        stack.enter_context(torch.cuda.device(DEVICES[architecture]))
        yield


@contextmanager
def idle():
    """For timing the host: no kernel runs, so results are meaningless."""
    from emulated_gpu import driver, tensors

    with installed(), driver.idle(), tensors.idle():
        yield
