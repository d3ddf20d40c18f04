"""The calls that PyTorch has to see: with gradients, under autocast, compiled or traced.

Imported only once such a call is made.
"""

from anyattn.api.pytorch.autocast import autocast
from anyattn.api.pytorch.routing import attend, attend_in_graph, is_needed

__all__ = ["attend", "attend_in_graph", "autocast", "is_needed"]
