"""DTensors that are sharded by batch or head, whose shards need nothing from each other."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch.tensors import seed_tensor
from anyattn._problem.options import ARRAYS, FUNCTIONS, OPTIONS, Arguments, Kind

_AXES = {
    Kind.SCORES: {"b": -4, "h": -3},
    Kind.PER_HEAD: {"b": -2, "h": -1},
    Kind.PER_BATCH: {"b": -1},
}
"""Where each kind has its batch and heads, if it is not laid out like q."""


def attend(given: dict[str, Any], attend_locally: Callable[[Arguments], Any]) -> Any:
    q = given["q"]
    layout = ("bshd" if given.get("layout") == "bshd" else "bhsd")[-q.dim() :]
    splits = _splits(given, layout)
    own_axes = {letter: layout.find(letter) - q.dim() for letter in "bh"}
    local = dict(given)
    for name, value in given.items():
        kind = OPTIONS[name].kind
        if kind in (Kind.TENSOR, Kind.SCALE, *_AXES):
            local[name] = _shard_of(name, value, q, splits, own_axes, _AXES.get(kind, own_axes))
        elif kind in ARRAYS or name in (*FUNCTIONS, "out"):
            raise UnsupportedError(f"{name} cannot be used with a DTensor; pass to_local() of each")
    if given.get("dropout_p"):
        # Every shard counts its batch and heads from 0, and so would repeat one pattern.
        seed = given["seed"] if "seed" in given else seed_tensor()
        shard = 0
        for axis in (axis for axis, letter in enumerate(splits) if letter):
            shard = shard * q.device_mesh.size(axis) + q.device_mesh.get_local_rank(axis)
        local["seed"] = int(seed) ^ shard

    results = attend_locally(Arguments(**local))
    out, lse = results if isinstance(results, tuple) else (results, None)
    out = _joined(out, q, splits, layout, (*q.shape[:-1], out.shape[-1]))
    if lse is None:
        return out
    rows = "bhs"[1 - q.dim() :]
    return out, _joined(lse, q, splits, rows, tuple(q.shape[layout.index(x)] for x in rows))


def _splits(given: dict[str, Any], layout: str) -> list[str]:
    """For each axis of the mesh: "b", "h", or "" if it replicates."""
    q, k = given["q"], given["k"]
    for name in "kv":
        if not isinstance(given[name], DTensor) or given[name].device_mesh != q.device_mesh:
            raise UnsupportedError(f"q is a DTensor, so {name} must be one on the same mesh")
        if given[name].dim() != q.dim() or (q.dim() == 4 and given[name].shape[0] != q.shape[0]):
            raise InputError(f"{name} is {tuple(given[name].shape)}, but q is {tuple(q.shape)}")
    for name in "qkv":
        for own, wanted in zip(given[name].placements, q.placements, strict=True):
            is_split = type(own) is Shard and own == wanted and layout[own.dim] in "bh"
            if not (is_split or own.is_replicate()) or (is_split and q.dim() < 3):
                raise UnsupportedError(
                    f"{name} is a DTensor placed as {given[name].placements}, and anyattn takes "
                    "q, k and v only if they are sharded alike, by batch or head; call "
                    "redistribute(), or use anyattn.distributed for sharded tokens"
                )
    splits = [layout[each.dim] if each.is_shard() else "" for each in q.placements]
    if "h" in splits:
        heads, kv_heads = q.shape[layout.index("h")], k.shape[layout.index("h")]
        ways = math.prod(q.device_mesh.size(axis) for axis, x in enumerate(splits) if x == "h")
        is_shared = kv_heads == 1 and "h" not in (
            layout[x.dim] for name in "kv" for x in given[name].placements if x.is_shard()
        )
        if heads != kv_heads and not is_shared and (kv_heads % ways or heads % kv_heads):
            raise UnsupportedError(
                f"a DTensor's {heads} heads over {kv_heads} KV heads do not fall into {ways} "
                "shards of whole groups"
            )
    return splits


def _shard_of(
    name: str, value: Any, q: Any, splits: list[str], own_axes: dict[str, int], axes: dict[str, int]
) -> Any:
    """The part that goes with q's. An ordinary array counts as the same on every rank."""
    if isinstance(value, (int, float)):
        return value
    mesh = q.device_mesh
    if not isinstance(value, DTensor):
        value = torch.as_tensor(value, device=q.device)
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    placements: list[Any] = []
    gradients: list[Any] = []
    for letter in splits:
        axis = axes.get(letter)
        if (
            axis is None
            or -axis > value.dim()
            or value.shape[axis] == 1 != q.shape[own_axes[letter]]
        ):
            placements.append(Replicate())
            gradients.append(Partial() if letter else Replicate())
            continue
        if OPTIONS[name].kind in _AXES and value.shape[axis] != q.shape[own_axes[letter]]:
            raise InputError(f"{name} is {tuple(value.shape)}, but q is {tuple(q.shape)}")
        placements.append(Shard(value.dim() + axis))
        gradients.append(placements[-1])
    if tuple(placements) != value.placements:
        value = value.redistribute(mesh, placements)
    return value.to_local(grad_placements=gradients)


def _joined(local: Tensor, q: Any, splits: list[str], axes: str, shape: tuple[int, ...]) -> Tensor:
    placements = [Shard(axes.index(letter)) if letter else Replicate() for letter in splits]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(
        local, q.device_mesh, placements, shape=torch.Size(shape), stride=strides
    )
