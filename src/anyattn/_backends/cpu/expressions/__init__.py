"""Score and mask expressions inside the CPU kernels."""
