"""Code in Triton's language."""
