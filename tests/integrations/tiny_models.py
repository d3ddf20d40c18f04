"""Tiny random transformers models, and inputs for them."""

import inspect

from optional import require

torch = require("torch")
transformers = require("transformers")

KEYWORDS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in KEYWORDS else "past_key_values"

LENGTH = 13
TOKENS = torch.randint(3, 64, (3, LENGTH), generator=torch.Generator().manual_seed(0))

# Weights this large make attention sharp, so that one wrongly visible key shows.
COMMON = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {**LAYERS, "intermediate_size": 32}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8}
MIXED_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 5},
    "gemma2": {**DECODER, **MIXED_WINDOWS, "attn_logit_softcapping": None},
    "gemma4_text": {
        **DECODER,
        "num_hidden_layers": 4,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 0,
    },
    "falcon": LAYERS,
    "gpt2": {**LAYERS, "scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {**DECODER, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {
        **DECODER,
        "attention_chunk_size": 4,
        "no_rope_layers": [1, 0],
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
    },
    "doge": DECODER,
    "deepseek_v32": {
        **ENCODER,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "index_head_dim"), 16),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 4),
        "v_head_dim": 8,
        "num_key_value_heads": 4,
        "index_topk": 4,
    },
    "minimax_m3_vl_text": {
        **DECODER,
        **dict.fromkeys(("dense_intermediate_size", "index_head_dim"), 8),
        **dict.fromkeys(("index_n_heads", "index_block_size", "index_topk_blocks"), 2),
        "rotary_dim": 4,
        "bos_token_id": 1,
        "layer_types": ["indexed_attention", "full_attention"],
        "mlp_layer_types": ["dense"] * 2,
    },
    "git": {**ENCODER, "vision_config": ENCODER},
    "bloom": LAYERS,
    "mpt": LAYERS,
    "bert": ENCODER,
    "modernbert": {**ENCODER, "local_attention": 6},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.2},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0},
}


def tiny(kind, model_class=transformers.AutoModelForCausalLM, using="anyattn", **changes):
    config = transformers.AutoConfig.for_model(kind, **{**COMMON, **CONFIGS[kind], **changes})
    torch.manual_seed(0)
    return model_class.from_config(config, attn_implementation=using).eval()


def assert_like_eager(run, kind, *model_class, **changes):
    ours, eager = (
        run(tiny(kind, *model_class, using=using, **changes)) for using in ("anyattn", "eager")
    )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


def assert_no_dense_masks(calls):
    assert calls
    assert all(call.mask is None or call.mask.shape[1:] == (1, 1, call.keys) for call in calls)


def forward(padding, **inputs):
    """The first output at real tokens. What padding itself attends to has no meaning."""
    mask = real_tokens(padding)
    return lambda model: model(TOKENS, attention_mask=mask, **inputs)[0][mask.bool()]


def generation(padding, **options):
    def run(model):
        result = model.generate(
            TOKENS,
            attention_mask=real_tokens(padding),
            max_new_tokens=6,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return torch.stack(result.logits)

    return run


NEW_TOKENS = 6
FIRST, SECOND, THIRD = TOKENS.tolist()
# The last finds its first pages in the cache.
PROMPTS = [FIRST, SECOND[:1], THIRD[:4], SECOND[:7], FIRST[:9] + THIRD[:2]]


def generate_batch(model, **options):
    """The sizes have had two homes and two names."""
    settings = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1
    )
    sizes = {"num_blocks": 32, "max_batch_tokens": 8, **options}
    if make := getattr(transformers, "ContinuousBatchingConfig", None):
        known = inspect.signature(make).parameters
        sizes["page_size" if "page_size" in known else "block_size"] = 4
        if "max_requests_per_batch" in known:
            sizes["max_requests_per_batch"] = 3
        return list(model.generate_batch(PROMPTS, settings, make(**sizes)).values())
    vars(settings).update(sizes, block_size=4)
    results = model.generate_batch(PROMPTS, settings).values()
    return sorted(results, key=lambda result: result.request_id)


def positions_of(*rows):
    """The position ids of rows that hold documents of the given lengths."""
    return torch.tensor([[at for length in row for at in range(length)] for row in rows])


def real_tokens(padding):
    mask = torch.ones_like(TOKENS)
    hidden = {
        "none": ([], []),
        "left": (range(7), range(2)),
        "right": (range(6, LENGTH), [LENGTH - 1]),
        "holes": ([2, 3], [1, 9]),
    }
    for row, columns in enumerate(hidden[padding]):
        mask[row, list(columns)] = 0
    return mask
