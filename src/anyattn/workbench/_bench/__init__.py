"""Measures anyattn against the limits of the machine and against other libraries."""
