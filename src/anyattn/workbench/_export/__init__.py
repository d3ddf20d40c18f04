"""Writes kernels as files for other stacks."""
