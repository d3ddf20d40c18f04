"""PyTorch's `scaled_dot_product_attention`, and a way to send a model's own calls to it."""

from anyattn.integrations import _tensors  # noqa: F401  (First, as it explains a missing PyTorch.)

# isort: split
from anyattn._frameworks.torch import operators as _operators  # noqa: F401  (For saved programs.)
from anyattn.integrations.torch._function import scaled_dot_product_attention
from anyattn.integrations.torch._redirecting import use_anyattn

__all__ = ["scaled_dot_product_attention", "use_anyattn"]
