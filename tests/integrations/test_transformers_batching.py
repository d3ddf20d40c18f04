"""Continuous batching, against each request generated alone."""

import pytest
from integrations.tiny_models import (
    CONFIGS,
    DECODER,
    ENCODER,
    NEW_TOKENS,
    PROMPTS,
    generate_batch,
    tiny,
)
from optional import require

import anyattn

torch = require("torch")
transformers = require("transformers")

pytestmark = pytest.mark.usefixtures("calls")

LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
MODELS = {
    "diffllama": DECODER,  # It works on the values between its cache and its attention.
    "deepseek_v3": {**ENCODER, **LATENT, "v_head_dim": 8, "num_key_value_heads": 4},
}


def assert_greedy(results, eager):
    assert [result.prompt_ids for result in results] == PROMPTS
    for result in results:
        assert len(result.generated_tokens) == NEW_TOKENS, result.error
        logits = eager(torch.tensor([result.prompt_ids + result.generated_tokens[:-1]])).logits
        assert logits[0, -NEW_TOKENS:].argmax(-1).tolist() == result.generated_tokens


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", *MODELS])
def test_each_request_gets_its_own_tokens(monkeypatch, kind):
    monkeypatch.setitem(CONFIGS, kind, MODELS.get(kind) or CONFIGS[kind])
    changes = {"gemma2": {"attn_logit_softcapping": 1.0}, "gpt_oss": {"sliding_window": 6}}
    ours, eager = (tiny(kind, using=x, **changes.get(kind, {})) for x in ("anyattn", "eager"))
    assert_greedy(generate_batch(ours), eager)
    assert ours.config._attn_implementation == "anyattn"


def test_pages_are_read_in_place_with_no_mask(monkeypatch):
    from anyattn.integrations.transformers import _batching, _stored

    def record(q, k_pages, v_pages, block_table, lengths, **options):
        steps.append(options["cu_seqlens_q"].diff().tolist())
        assert "mask" not in options
        return anyattn.paged_attention(q, k_pages, v_pages, block_table, lengths, **options)

    steps = []
    monkeypatch.setattr(_batching, "paged_attention", record)
    monkeypatch.delattr(_stored.PagedStates, "dense")
    assert_greedy(generate_batch(tiny("llama")), tiny("llama", using="eager"))
    assert any(min(counts) == 1 < max(counts) for counts in steps), "prefill beside decode"


def test_padded_steps(monkeypatch):
    """transformers pads a step's tensors for a compiled model."""
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False)
    results = generate_batch(tiny("gemma2"), q_padding_interval_size=4, kv_padding_interval_size=8)
    assert_greedy(results, tiny("gemma2", using="eager"))


@pytest.mark.parametrize(("using", "is_captured"), [("anyattn", False), ("eager", True)])
def test_steps_are_not_captured_on_a_gpu(monkeypatch, using, is_captured):
    from transformers.generation.continuous_batching import initialization

    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "cuda")
    sizes = transformers.ContinuousBatchingConfig(num_blocks=4, q_padding_interval_size=4)
    manager = tiny("llama", using=using).init_continuous_batching(continuous_batching_config=sizes)
    assert manager.continuous_batching_config.use_cuda_graph == (is_captured, is_captured)
    assert sizes.use_cuda_graph is None


def test_other_implementations_are_left_alone():
    model = tiny("llama", using="eager")
    assert_greedy(generate_batch(model), model)


def test_a_model_that_makes_its_own_mask_is_refused():
    results = generate_batch(tiny("doge"))
    assert results
    assert all("`attention_mask`" in result.error for result in results)
