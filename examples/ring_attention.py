"""Trains one attention layer on a sequence that is sharded across ranks, then decodes from it.

    torchrun --nproc-per-node 2 examples/ring_attention.py --tokens 4096

Rank 0 also computes everything alone, to check the results.
"""

from __future__ import annotations

import argparse
import datetime

import torch
import torch.distributed as dist

import anyattn
from anyattn.distributed import gather, ring_attention, shard, sharded_decode

WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 256, 4, 2, 64


def project(tokens: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """q, k and v, as `(B, S, H, D)`."""
    heads = torch.unflatten(tokens @ weight, 2, (-1, HEAD_SIZE))
    return torch.split(heads, [HEADS, KV_HEADS, KV_HEADS], dim=2)


def report(name: str, sharded: torch.Tensor, alone: torch.Tensor) -> None:
    error = float(torch.dist(sharded, alone) / torch.linalg.norm(alone))
    if not error < 1e-5:
        raise SystemExit(f"{name} differs from one process's by {error:.1e}")
    print(f"{name} matches one process to {error:.1e}")


def run(length: int) -> None:
    torch.manual_seed(0)  # Every rank makes the same weights and data.
    weight = torch.randn(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE) / WIDTH**0.5
    weight.requires_grad_()
    tokens = torch.randn(1, length, WIDTH)

    q, k, v = project(shard(tokens, 1, order="zigzag"), weight)
    out = ring_attention(q, k, v, order="zigzag", causal=True, layout="bshd")
    # The loss is the sum of the ranks' losses, so a shared weight's gradient is a sum too.
    (gradient,) = torch.autograd.grad(out.square().sum(), weight)
    dist.all_reduce(gradient)
    whole_out = gather(out.detach(), 1, order="zigzag")

    with torch.no_grad():
        # One new query sees every key, so the order of the shards does not matter.
        query = project(torch.randn(1, 1, WIDTH), weight)[0]
        decoded = sharded_decode(query, k, v, layout="bshd")

    if dist.get_rank() == 0:
        q, k, v = project(tokens, weight)
        out = anyattn.attention(q, k, v, causal=True, layout="bshd")
        report("the output", whole_out, out.detach())
        report("the gradient", gradient, torch.autograd.grad(out.square().sum(), weight)[0])
        report("decoding", decoded, anyattn.attention(query, k.detach(), v.detach(), layout="bshd"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096)
    length = parser.parse_args().tokens
    # The time-out is how long the others wait for a rank that has gone silent.
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
    try:
        run(length)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
