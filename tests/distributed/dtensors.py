"""What each of four ranks runs on DTensors. All see the same results, and so fail together."""

import pytest
import torch
from support import normal, random_qkv
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import anyattn


def attend_on_a_mesh(group):
    mesh = init_device_mesh("cpu", (2, 2))
    arrays = (*random_qkv(6, 9, batch=3, heads=4, kv_heads=2), normal((4, 6, 9)))
    whole = [torch.tensor(x, requires_grad=True) for x in arrays]

    def results(q, k, v, bias):
        out, lse = anyattn.attention(q, k, v, bias=bias, kv_lengths=[9, 3, 7], return_lse=True)
        return out, lse, *torch.autograd.grad(out.square().sum(), (q, k, v, bias))

    def placed(*placements):
        return [distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in whole[:3]]

    expected = results(*whole)
    for placements in [(Shard(0), Shard(1)), (Shard(1), Replicate())]:
        out, *others, grad_bias = results(*placed(*placements), whole[3])
        assert out.placements == placements
        found = [*(x.full_tensor() for x in (out, *others)), grad_bias]
        torch.testing.assert_close(found, list(expected))

    sdpa, parts = torch.nn.functional.scaled_dot_product_attention, placed(Shard(0), Shard(1))
    with torch.no_grad():
        with anyattn.integrations.torch.use_anyattn() as block:
            out = sdpa(*parts, enable_gqa=True)
        assert block.calls == 1
        torch.testing.assert_close(out.full_tensor(), sdpa(*whole[:3], enable_gqa=True))
        ones = distribute_tensor(torch.ones(2, 2, 6, 8), mesh, (Shard(0), Shard(1)))
        dropped = anyattn.attention(ones, ones, ones, dropout_p=0.5, seed=1).full_tensor()
        assert len(dropped.flatten(0, 1).unique(dim=0)) == 4
        for placements in [(Shard(2), Replicate()), (Shard(1), Shard(1)), (Partial(), Shard(1))]:
            with pytest.raises(anyattn.UnsupportedError, match="DTensor"):
                anyattn.attention(*placed(*placements))
        with pytest.raises(anyattn.UnsupportedError, match="mask_mod"):
            anyattn.attention(*parts, mask_mod=lambda b, h, i, j: h > 0)
