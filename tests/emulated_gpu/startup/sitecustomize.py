"""Python imports this as it starts, under `python -m emulated_gpu`."""

import emulated_gpu

_for_good = emulated_gpu.installed()
_for_good.__enter__()
