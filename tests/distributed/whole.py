"""The whole sequence in one process: its shards, and dense float64 results to judge them by."""

import math

import numpy as np
import torch
from support import keys_ahead, visible_keys


def token_numbers(lengths, order):
    """Which tokens each rank holds."""
    remaining, shards = list(range(sum(lengths))), []
    for length in lengths:
        late = [remaining.pop() for _ in range(length // 2 if order == "zigzag" else 0)]
        early = [remaining.pop(0) for _ in range(length - len(late))]
        shards.append(torch.tensor(early + late[::-1], dtype=torch.int64))
    return shards


def dense_attention(q, k, v, sinks=None, scale=None, softcap=None, alibi_slopes=None, **hiding):
    k, v = (it.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for it in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    shape = tuple(scores.shape)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distance = np.abs(keys_ahead(shape, hiding.get("q_offset")))
        scores = scores - torch.from_numpy(np.asarray(alibi_slopes)[..., None, None] * distance)
    scores = scores.masked_fill(~torch.from_numpy(visible_keys(shape, **hiding)), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None, None].expand(*shape[:3], 1)], dim=3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3).masked_fill(empty, 0)[..., : shape[3]]
    return weights @ v, scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)


def dense_results(tensors, grad_out, grad_lse, options):
    leaves = {name: it.double().clone().requires_grad_() for name, it in tensors.items()}
    out, lse = dense_attention(**leaves, **options)
    torch.autograd.backward((out, lse), (grad_out.double(), grad_lse.double()))
    return {"out": out.detach(), "lse": lse.detach()} | {n: it.grad for n, it in leaves.items()}
