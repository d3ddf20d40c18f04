"""Ring attention and sharded decoding over NCCL, with one rank, beside the plain call."""

import sys

import torch
import torch.distributed as dist

import anyattn
from anyattn.distributed import ring_attention, sharded_decode


def main(backend="nccl"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    inputs = [it.requires_grad_() for it in torch.randn(3, 1, 2, 70, 16, device="cuda").half()]
    upstream, found = torch.randn_like(inputs[0]), []
    for attend in (ring_attention, anyattn.attention):
        out = attend(*inputs, causal=True)
        found.append((out, *torch.autograd.grad(out, inputs, upstream)))
    torch.testing.assert_close(*found, atol=4e-3, rtol=4e-3)
    q, k, v = (it.detach() for it in inputs)
    step = q[:, :, -1:], k, v
    torch.testing.assert_close(sharded_decode(*step), anyattn.attention(*step))
    dist.destroy_process_group()
    print(f"ring_attention and sharded_decode agree with attention over {backend}")


if __name__ == "__main__":
    main(*sys.argv[1:])
