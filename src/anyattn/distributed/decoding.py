"""Attention of the same queries over a cache that is sharded across ranks."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch.distributed import ProcessGroup

from anyattn._api import attention
from anyattn._api.merging import Partial, merged
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.tensors import NAMESPACE
from anyattn.distributed.arguments import ShardArguments, needs_gradient, sink_keys, within_limits
from anyattn.distributed.ranks import Proposal, Ranks, agree

_OF_THE_SHARD = ("kv_lengths", "mask", "bias", "k_scale", "v_scale")


@uncompiled
def sharded_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """`attention` over the ranks' caches, end to end. Only partial results travel.

    Args:
        q: The same on every rank.
        k, v: This rank's part of the cache, of any length.
        group: The ranks that share the cache. The default is all of them.
        **options: `attention`'s scale, causal, window, q_offset, softcap, alibi_slopes, sinks,
            layout and return_lse, which describe the whole cache; and its kv_lengths, mask, bias,
            k_scale and v_scale, which describe this rank's part.

    Returns:
        A tensor, or `(out, lse)`, the same on every rank.
    """
    ranks = Ranks(group)
    given, (capacities, has_lengths) = agree(
        ranks, "sharded_decode", lambda: _check((q, k, v), options)
    )
    lengths = [[keys] * given.problem.batch for keys in capacities]
    if any(has_lengths):
        in_use = given.inputs.kv_lengths
        own = lengths[ranks.rank] if in_use is None else in_use.tolist()
        parts = ranks.all_gather(torch.tensor(own, dtype=torch.int64, device=ranks.device))
        lengths = [part.tolist() for part in parts]
        _check_positions(given, lengths)
    own_options: dict[str, Any] = {
        **options,
        "q_offset": _offsets_in_shard(given, lengths, ranks.rank),
        "sinks": None,
        "out_dtype": given.part_dtype,
        "return_lse": True,
    }
    out, lse = attention(given.q, given.k, given.v, **own_options)
    return given.result(*_merge_over_ranks(ranks, given, given.as_bhsd(out), lse))


def _check(
    tensors: tuple[torch.Tensor, ...], options: dict[str, Any]
) -> tuple[ShardArguments, Proposal]:
    for name, value in (*zip("qkv", tensors, strict=True), *options.items()):
        if needs_gradient(value):
            raise UnsupportedError(
                f"{name} requires gradients, which sharded_decode does not give; "
                "call under torch.no_grad(), or train with ring_attention"
            )
    given = ShardArguments("sharded_decode", tensors, options, _OF_THE_SHARD)
    q = given.q.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    terms = given.terms() | {
        "the number of queries": given.problem.queries,
        "the checksum of q": zlib.crc32(q.flatten().view(torch.uint8).numpy().tobytes()),
    }
    return given, Proposal(terms, (given.problem.keys, given.inputs.kv_lengths is not None))


def _check_positions(given: ShardArguments, lengths: list[list[int]]) -> None:
    """`attention`'s refusal of a right-padded batch, for the whole cache. All ranks raise."""
    problem = given.problem
    uses_positions = problem.causal or problem.window != (None, None) or given.slopes is not None
    if uses_positions and given.q_offsets is None:
        for entry, length in enumerate(map(sum, zip(*lengths, strict=True))):
            if 0 < length < problem.queries:
                raise InputError(
                    f"batch entry {entry} has {length} keys in use on all ranks but "
                    f"{problem.queries} queries, so their positions are unclear; pass q_offset, "
                    "which is 0 for queries that are padded on the right"
                )


def _offsets_in_shard(given: ShardArguments, lengths: list[list[int]], rank: int) -> list[int]:
    offsets = []
    for entry, by_rank in enumerate(zip(*lengths, strict=True)):
        offset = sum(by_rank) - given.problem.queries
        if given.q_offsets is not None:
            offset = int(given.q_offsets[entry])
        offsets.append(within_limits(offset - sum(by_rank[:rank])))
    return offsets


def _merge_over_ranks(
    ranks: Ranks, given: ShardArguments, out: torch.Tensor, lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    out = out.to(given.sum_dtype)
    gathered = ranks.all_gather(torch.cat([out, lse.reshape(*out.shape[:3], 1)], dim=3))
    parts = [Partial(part[..., :-1], part[..., -1:]) for part in gathered]
    if given.sinks is not None:
        parts.append(sink_keys(given.sinks, out))
    whole = merged(NAMESPACE, parts, out.dtype)
    return whole.out.to(given.out_dtype), whole.lse(NAMESPACE)[..., 0]
