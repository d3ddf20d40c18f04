"""`make gpu-check`: what to run on a machine with a GPU, in stages."""

MOST_PROCESSES = 16
"""Each takes some of the GPU's memory, and a machine may show hundreds of cores."""
