"""The calls that JAX has to see: under a transformation, or with its keys or functions.

Imported only once such a call is made.
"""

from anyattn.api.jax.routing import attend

__all__ = ["attend"]
