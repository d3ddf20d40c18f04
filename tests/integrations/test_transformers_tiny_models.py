"""Tiny random models, against eager attention: caches, windows, masks and refusals."""

import pytest
from integrations.tiny_models import (
    LENGTH,
    TOKENS,
    assert_like_eager,
    assert_no_dense_masks,
    forward,
    generation,
    real_tokens,
    tiny,
)
from optional import require

import anyattn

torch = require("torch")
transformers = require("transformers")

pytestmark = pytest.mark.usefixtures("calls")

any_padding = pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
any_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


@any_padding
@pytest.mark.parametrize("kind", ["mistral", "llama4_text", "bert", "modernbert"])
def test_padded_batches_need_no_dense_mask(calls, kind, padding):
    assert_like_eager(forward(padding), kind, transformers.AutoModel)
    assert_no_dense_masks(calls)
    assert all((call.mask is None) == (padding == "none") for call in calls)


@pytest.mark.parametrize(
    ("padding", "chunk", "cache"),
    [
        ("none", None, "static"),
        ("none", 4, "dynamic"),
        ("left", None, "dynamic"),
        ("left", 4, "static"),
    ],
)
@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "llama4_text"])
def test_generation_needs_no_dense_mask(calls, kind, padding, chunk, cache):
    run = generation(padding, cache_implementation=cache, prefill_chunk_size=chunk)
    assert_like_eager(run, kind)
    assert_no_dense_masks(calls)
    assert calls[0].queries == (chunk or LENGTH)


@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
def test_static_cache_with_no_padding_mask_hides_its_empty_slots(kind):
    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        pieces = TOKENS.split([3, 1, 6, 1, 2], dim=1)
        return torch.cat([model(piece, cache=cache).logits for piece in pieces], dim=1)

    assert_like_eager(run, kind)


def test_beam_search():
    assert_like_eager(generation("left", num_beams=2), "llama")


@any_cache
@pytest.mark.parametrize("kind", ["llama", "doge"])
def test_inference_mode(kind, cache):
    with torch.inference_mode():
        assert_like_eager(generation("left", cache_implementation=cache), kind)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_err_no_more_than_twice_eagers(dtype):
    run = forward("left")
    exact = run(tiny("llama", using="eager"))
    ours, eager = (run(tiny("llama", using=using).to(dtype)) for using in ("anyattn", "eager"))
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


def test_a_prompt_within_one_chunk_is_only_causal(calls):
    for size, is_cut in ((LENGTH, False), (LENGTH - 1, True)):
        calls.clear()
        assert_like_eager(forward("none"), "llama4_text", attention_chunk_size=size)
        assert (calls[0].mask_mod is not None) == is_cut


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_decoder_made_bidirectional(kind, padding):
    assert_like_eager(forward(padding, is_causal=False, use_cache=False), kind)


@pytest.mark.parametrize(("padding", "cache"), [("none", "static"), ("right", "dynamic")])
@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_cross_attention_and_position_bias(calls, kind, padding, cache):
    run = generation(padding, cache_implementation=cache, decoder_input_ids=TOKENS[:, :4])
    assert_like_eager(run, kind, transformers.AutoModelForSeq2SeqLM)
    assert any((call.queries, call.keys) == (1, LENGTH) for call in calls)
    assert_no_dense_masks(calls)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
def test_a_users_4d_mask_replaces_the_models_own(kind, heads):
    noise = torch.randn(3, heads, LENGTH, LENGTH, generator=torch.Generator().manual_seed(1))
    keep = (noise > 0) | torch.eye(LENGTH, dtype=torch.bool)
    ours, eager = (tiny(kind, transformers.AutoModel, using) for using in ("anyattn", "eager"))
    hidden = torch.where(keep, 0, torch.finfo(torch.float32).min)
    for given, additive in ((keep, hidden), (hidden + noise, hidden + noise)):
        torch.testing.assert_close(
            ours(TOKENS, attention_mask=given)[0],
            eager(TOKENS, attention_mask=additive)[0],
            atol=1e-4,
            rtol=0,
        )


@any_padding
def test_a_model_that_reworks_its_mask(calls, padding):
    assert_like_eager(forward(padding), "doge")
    assert calls


def test_a_mask_edited_in_place(calls):
    def hide_first_key(module, args, kwargs):
        kwargs["attention_mask"][:, :, 1:, 0] = -torch.inf

    def run(model):
        model.model.layers[1].register_forward_pre_hook(hide_first_key, with_kwargs=True)
        return model(TOKENS).logits

    assert_like_eager(run, "llama")
    assert [call.mask is None for call in calls] == [True, False]


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", ["bloom", "mpt"])
@pytest.mark.filterwarnings("ignore:.*attention code of its own")
def test_models_with_their_own_attention_stay_right(calls, kind, padding):
    assert_like_eager(forward(padding), kind)
    assert_like_eager(generation(padding), kind)
    assert not calls


@pytest.mark.parametrize(
    ("kind", "model_class"),
    [("git", transformers.AutoModelForCausalLM), ("bloom", transformers.AutoModel)],
)
def test_models_with_their_own_attention_load_with_a_warning(kind, model_class):
    from anyattn.integrations.transformers._own_attention import _prepare

    _prepare.cache_clear()
    with pytest.warns(UserWarning, match="attention code of its own"):
        assert_like_eager(forward("right"), kind, model_class)


@pytest.mark.filterwarnings("error:.*attention code of its own")
def test_other_models_load_without_one(calls):
    forward("none")(tiny("llama", transformers.AutoModelForTokenClassification))
    assert calls


@pytest.mark.parametrize(
    ("kind", "padding", "options"),
    [
        ("deepseek_v32", "left", {}),
        ("minimax_m3_vl_text", "left", {"prefill_chunk_size": 5}),
        ("minimax_m3_vl_text", "holes", {"cache_implementation": "static"}),
    ],
)
def test_sparse_models_decode_from_their_indices(calls, kind, padding, options):
    assert_like_eager(generation(padding, **options), kind)
    assert calls[-2].kv_indices.shape[2:] == (1, 4)


def test_selected_blocks_become_a_mask_for_gradients_and_weights():
    def run(model):
        with torch.enable_grad():
            result = model(TOKENS[:, :-1], use_cache=True)
            step = model(TOKENS[:, -1:], cache=result.cache)
            step.logits.square().mean().backward()
        prompt = model(TOKENS[:, :-1], use_cache=True)
        weights = model(TOKENS[:, -1:], cache=prompt.cache, output_attentions=True).attentions[0]
        return model.model.layers[0].self_attn.q_proj.weight.grad, weights

    assert_like_eager(run, "minimax_m3_vl_text")


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "llama4_text", "modernbert", "t5", "doge"])
def test_output_attentions_gives_eagers_weights(calls, kind):
    real = real_tokens("left").bool()
    inputs = {"decoder_input_ids": TOKENS} if kind == "t5" else {}

    def run(model):
        outputs = model(TOKENS, attention_mask=real, output_attentions=True, **inputs)
        layers = [x for name in outputs if name.endswith("attentions") for x in outputs[name]]
        assert len(layers) >= 2
        assert all(layer.isfinite().all() for layer in layers)
        return [layer.transpose(1, 2)[real] for layer in layers]

    changes = {"attn_logit_softcapping": 0.1} if kind == "gemma2" else {}
    assert_like_eager(run, kind, transformers.AutoModel, **changes)
    assert calls


def test_falcon_refuses_the_weights_that_it_would_lose():
    model = tiny("falcon")
    with pytest.raises(anyattn.UnsupportedError, match="`output_attentions`"):
        model(TOKENS, output_attentions=True)
    model.set_attn_implementation("eager")
    assert model(TOKENS, output_attentions=True).attentions[0].shape == (3, 4, LENGTH, LENGTH)


def test_weights_reach_a_model_that_hides_the_request_from_its_layers():
    def drop_request(module, args, kwargs):
        del kwargs["output_attentions"]

    def run(model):
        for layer in model.model.layers:
            layer.register_forward_pre_hook(drop_request, with_kwargs=True)
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        return torch.stack(model(TOKENS, cache=cache, output_attentions=True).attentions)

    assert_like_eager(run, "llama")


@pytest.mark.parametrize("keyword", ["indices", "block_indices", "block_table", "k_cache"])
def test_keywords_that_attention_would_read_are_refused_by_name(keyword):
    with pytest.raises(anyattn.UnsupportedError, match=f"`{keyword}`"):
        tiny("llama")(TOKENS, **{keyword: torch.zeros(3, LENGTH, 2, dtype=torch.long)})


def eager_attention_forward(module, query, key, value, attention_mask, head_mask=None, **kwargs):
    """Found beside `CustomLayer`, as a model's own is."""


class CustomLayer(torch.nn.Module):
    pass


def test_a_keyword_of_a_custom_models_eager_attention_is_refused():
    attend, x = transformers.AttentionInterface()["anyattn"], torch.randn(1, 2, 5, 8)
    with pytest.raises(anyattn.UnsupportedError, match="`head_mask`"):
        attend(CustomLayer(), x, x, x, None, head_mask=torch.ones(2))
    out, _ = attend(CustomLayer(), x, x, x, None, length=5)
    torch.testing.assert_close(out.transpose(1, 2), anyattn.attention(x, x, x))


@pytest.mark.parametrize("kind", ["llama", "bert", "modernbert"])
def test_keywords_that_a_model_only_passes_along_change_nothing(kind):
    extras = {"special_tokens_mask": TOKENS * 0, "length": [LENGTH] * 3, "never_heard_of": 0}
    assert_like_eager(forward("right", **extras), kind, transformers.AutoModel)


@pytest.mark.parametrize(
    ("option", "kind", "changes"),
    [("softcap", "gemma2", {"attn_logit_softcapping": 0.1}), ("sinks", "gpt_oss", {})],
)
def test_softcap_and_sinks_go_to_the_kernel(calls, option, kind, changes):
    assert_like_eager(generation("left"), kind, **changes)
    assert_no_dense_masks(calls)
    assert all(getattr(call, option) is not None for call in calls)


def test_harmless_and_unset_keywords_pass():
    run = forward("left", output_hidden_states=True, output_attentions=False, never_heard_of=None)
    assert_like_eager(run, "llama")
    assert_like_eager(
        lambda model: model(TOKENS, labels=TOKENS, shift_labels=TOKENS, ignore_index=3).loss,
        "llama",
    )


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused():
    model = tiny("bert", transformers.AutoModel).requires_grad_(False)
    with pytest.raises(anyattn.UnsupportedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda tokens: model(tokens)[0], TOKENS)


class TestLayersThatPassNoMask:
    @staticmethod
    def attend(q, k, **keywords):
        function = transformers.AttentionInterface()["anyattn"]
        return function(torch.nn.Module(), q, k, k, None, **keywords)[0].transpose(1, 2)

    @pytest.mark.parametrize("is_causal", [None, False, True])
    def test_follow_the_causal_flag(self, is_causal):
        q, k = torch.randn(2, 2, 2, 5, 8)
        expected = anyattn.attention(q, k, k, causal=bool(is_causal))
        torch.testing.assert_close(self.attend(q, k, is_causal=is_causal), expected)

    def test_may_share_one_query_across_the_batch(self):
        q, k = torch.randn(1, 2, 3, 8), torch.randn(4, 2, 5, 8)
        expected = anyattn.attention(q.repeat(4, 1, 1, 1), k, k)
        torch.testing.assert_close(self.attend(q, k), expected)

    def test_may_have_a_sink_for_each_query(self):
        inputs = [torch.randn(2, 2, 5, size, requires_grad=True) for size in (8, 8, 1)]
        q, k, sinks = inputs
        with torch.enable_grad():
            exact = torch.cat([q.double() @ k.double().mT / 8**0.5, sinks], -1).softmax(-1)
            expected = (exact[..., :-1] @ k.double()).float()
            ours, theirs = (
                (out, torch.autograd.grad(out.square().sum(), inputs))
                for out in (self.attend(q, k, sinks=sinks), expected)
            )
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
        with pytest.raises(anyattn.InputError, match="`sinks` must have shape"):
            self.attend(q, k, sinks=torch.zeros(2))

    def test_are_refused_if_the_causal_alignment_is_unknown(self):
        with pytest.raises(anyattn.UnsupportedError, match="`is_causal`"):
            self.attend(torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), is_causal=True)
