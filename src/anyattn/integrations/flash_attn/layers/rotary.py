"""Rotary position embedding, as functions and as a module. A last underscore means in place."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anyattn._core.errors import InputError
from anyattn.integrations.flash_attn._conventions import DENSE, split_heads, unpacked
from anyattn.integrations.flash_attn.ops.triton.rotary import apply_rotary, overwritten

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair by a right angle."""
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    real, imaginary = x.reshape(*x.shape[:-1], *shape).unbind(axis)
    return torch.stack((-imaginary, real), axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """With a row of `cos` and `sin` for each token, perhaps after a batch axis."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise InputError(
            f"cos must be at most half of headdim {x.shape[-1]} wide, got {width // 2}"
        )
    cos, sin = (
        torch.stack((table, table), -1 if interleaved else -2).flatten(-2).unsqueeze(-2)
        for table in (cos, sin)
    )
    part, rest = x[..., :width], x[..., width:]
    return torch.cat((part * cos + rotate_half(part, interleaved) * sin, rest), -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k, which are stacked or, with `num_heads_q`, lie side by side along the heads."""
    q, k, v = split_heads(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwritten(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turns the keys of `(batch, seqlen, 2, nheads, headdim)`."""
    k, v = unpacked("kv", kv, DENSE)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwritten(kv, torch.stack((k, v), 2))


# FlashAttention's autograd functions, whose `apply` some programs call.
ApplyRotaryEmb = SimpleNamespace(apply=apply_rotary_emb)
ApplyRotaryEmbKV_ = SimpleNamespace(apply=apply_rotary_emb_kv_)
ApplyRotaryEmbQKV_ = SimpleNamespace(apply=apply_rotary_emb_qkv_)


class RotaryEmbedding(torch.nn.Module):
    """Keeps tables of the angles, and turns q and k in place. `scale_base` adds xPos's decay.

    Model code subclasses this, and so relies on the names that begin with an underscore too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Gives `qkv`, or with `kv` takes the first argument as q and gives `(q, kv)`."""
        if max_seqlen is None:
            last = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = qkv.shape[1] + int(last)
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        options: Any = {"interleaved": self.interleaved, "seqlen_offsets": seqlen_offset}
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, num_heads_q=num_heads_q, **options)
        q = apply_rotary(qkv, *for_q, inplace=True, **options)
        return q, apply_rotary_emb_kv_(kv, *for_k, **options)

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        if seqlen <= self._seq_len_cached and old is not None:
            is_usable = not (self.training and old.is_inference())
            if is_usable and (old.device, old.dtype) == (device, dtype):
                return
        frequencies = self.inv_freq
        if self.pos_idx_in_fp32 and frequencies.dtype != torch.float32:
            frequencies = self._compute_inv_freq(device)  # Casting the model has rounded them.
        positions = torch.arange(seqlen, device=device, dtype=frequencies.dtype)[:, None]
        angles = positions * frequencies.to(device)
        tables = torch.stack((angles.cos(), angles.sin()))
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen
