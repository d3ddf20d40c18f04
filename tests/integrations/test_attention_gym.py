"""Every mask and score function of attention-gym runs unchanged, and means what it does there."""

import importlib
import inspect
import pkgutil

import pytest
from optional import require
from training.oracle import exact_attention, qkv, torch

import anyattn

flex = require("anyattn.integrations.flex_attention")
MODULES = [
    importlib.import_module(module.name)
    for package in map(require, ("attn_gym.masks", "attn_gym.mods"))
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
]
MAKERS = {
    name: maker
    for module in MODULES
    for name, maker in vars(module).items()
    if name.startswith(("generate_", "batchify_")) and name != "generate_random_lengths"
}
CAUSAL, OFFSETS = require("attn_gym.masks").causal_mask, torch.tensor([0, 9, 30, 31, 64])


def whole(end, *shape):
    return torch.randint(end, shape)


# For 2 heads and 64 tokens.
ARGUMENTS = {
    "batchify_mask_mod": lambda: (CAUSAL, 20),
    "generate_activation_score_mod": lambda: (),
    "generate_alibi_bias": lambda: (2,),
    "generate_block_diffusion_mask": lambda: (32, 4),
    "generate_dilated_sliding_window": lambda: (9, 2),
    "generate_doc_mask_mod": lambda: (CAUSAL, OFFSETS),
    "generate_global_sliding_window": lambda: (3, whole(9, 64) == 0),
    "generate_graphormer_edge_bias": lambda: (
        torch.randn(2, 3, 5), whole(5, 1, 64, 64, 3).int(), whole(4, 1, 64, 64).int()
    ),
    "generate_graphormer_spatial_bias": lambda: (torch.randn(2, 6), whole(6, 1, 64, 64).int()),
    "generate_jetspec_training_mask_mod": lambda: (10, 6),
    "generate_jetspec_tree_causal_mask_mod": lambda: (10, whole(2, 64, 64)),
    "generate_mla_rope_score_mod": lambda: (
        torch.randn(1, 2, 64, 64), torch.randn(1, 1, 64, 64), 2, 0.1
    ),
    "generate_morton_natten": lambda: (8, 8, 3, 3),
    "generate_natten": lambda: (8, 8, 3, 5),
    "generate_packed_causal_doc_mask_mod": lambda: (OFFSETS,),
    "generate_prefix_lm_mask": lambda: (7,),
    "generate_sandwich_bias": lambda: (2, 64),
    "generate_shared_prefix_mask_mod": lambda: (OFFSETS, torch.tensor([0, 0, 2, 2])),
    "generate_sliding_window": lambda: (9,),
    "generate_spatial_head_mask_mod": lambda: (4, 5, 12, 1, True, 4),
    "generate_sta_mask_mod_2d": lambda: ((6, 8), (4, 6), (2, 2), 9),
    "generate_sta_mask_mod_3d": lambda: ((3, 4, 4), (1, 2, 4), (1, 2, 2), 9),
    "generate_tanh_softcap": lambda: (2,),
    "generate_temporal_head_mask_mod": lambda: (4, 5, 12, 1),
    "generate_tiled_natten": lambda: (8, 8, 3, 3, 4, 4),
    "generate_vision_cross_attention_mask_mod": lambda: (whole(64, 4, 2).sort()[0], 16),
    "generate_vsa_mask_mod": lambda: (whole(8, 1, 2, 8, 3), 8, whole(8, 8) + 1),
    "generate_vsa_padding_mask_mod": lambda: (whole(8, 8) + 1, 8),
}  # fmt: skip
# The others use only operations whose lowering the conformance tests check.
COMPILED = ("activation", "mla_rope", "vsa_mask")


def test_none_is_left_out():
    assert MAKERS.keys() == ARGUMENTS.keys()


@pytest.mark.parametrize("name", ARGUMENTS)
def test_function(name):
    torch.manual_seed(0)
    function, (q, k, v) = (
        MAKERS[name](*ARGUMENTS[name]()),
        (x.detach() for x in qkv(64, 64, heads=2)),
    )
    if len(inspect.signature(function).parameters) == 4:
        role, dense = "mask_mod", {"mask": flex.create_mask(function, 1, 2, 64, 64, "cpu")}
    else:
        role, dense = "score_mod", {"score_mod": lambda *grids: at_each_score(function, *grids)}
    backend = "cpu" if any(word in name for word in COMPILED) else "reference"
    out = anyattn.attention(q, k, v, **{role: function}, backend=backend)
    torch.testing.assert_close(out, exact_attention(q, k, v, **dense)[0])


def at_each_score(function, *grids):
    return torch.vmap(function)(*(grid.flatten() for grid in grids)).view(grids[0].shape)


def test_a_block_mask_made_from_lists():
    vsa, tensors = require("attn_gym.masks.vsa"), [x.detach() for x in qkv(64, 64, heads=2)]
    chosen, sizes = torch.rand(1, 2, 8, 8).argsort()[..., :3], whole(3, 8) + 6
    out = flex.flex_attention(*tensors, block_mask=vsa.create_vsa_block_mask(chosen, 8, 8, sizes))
    mask = flex.create_mask(vsa.generate_vsa_mask_mod(chosen, 8, sizes), 1, 2, 64, 64, "cpu")
    torch.testing.assert_close(out, exact_attention(*tensors, mask=mask)[0])
