"""Threads and scratch memory for generated kernels."""
