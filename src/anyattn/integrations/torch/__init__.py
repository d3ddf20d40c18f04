"""PyTorch's `scaled_dot_product_attention`, and two ways to send a model's own calls to it."""

from anyattn.integrations import _tensors  # noqa: F401  (First, as it explains a missing PyTorch.)

# isort: split
from anyattn._frameworks.torch import operators as _operators  # noqa: F401  (For saved programs.)
from anyattn.integrations.torch._function import scaled_dot_product_attention
from anyattn.integrations.torch._installing import install, uninstall, use_anyattn
from anyattn.integrations.torch._switch import Switch

__all__ = ["Switch", "install", "scaled_dot_product_attention", "uninstall", "use_anyattn"]
