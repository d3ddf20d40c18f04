"""Adapters that let other libraries call anyattn. Each imports its library when used."""

from anyattn.integrations import transformers

__all__ = ["transformers"]
