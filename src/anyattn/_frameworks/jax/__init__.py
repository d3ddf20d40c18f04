"""JAX: the primitive for calls under a transformation, or with its keys or functions."""
