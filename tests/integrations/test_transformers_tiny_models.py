"""Tiny random models, against eager attention: caches, windows, masks and refusals."""

import pytest
from integrations.tiny_models import LENGTH, TOKENS, real_tokens, tiny
from optional import require

import anyattn

torch = require("torch")
transformers = require("transformers")

pytestmark = pytest.mark.usefixtures("calls")

any_padding = pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
any_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


def assert_like_eager(run, kind, *model_class, **changes):
    ours, eager = (
        run(tiny(kind, *model_class, using=using, **changes)) for using in ("anyattn", "eager")
    )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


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


def assert_no_dense_masks(calls):
    assert calls
    assert all(call.mask is None or call.mask.shape[1:] == (1, 1, call.keys) for call in calls)


@any_padding
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2", "bert", "modernbert"])
def test_padded_batches_need_no_dense_mask(calls, kind, padding):
    assert_like_eager(forward(padding), kind, transformers.AutoModel)
    assert_no_dense_masks(calls)
    assert all((call.mask is None) == (padding == "none") for call in calls)


@any_cache
@pytest.mark.parametrize("chunk", [None, 4], ids=["whole", "chunked"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_generation_needs_no_dense_mask(calls, kind, padding, chunk, cache):
    run = generation(padding, cache_implementation=cache, prefill_chunk_size=chunk)
    assert_like_eager(run, kind)
    assert_no_dense_masks(calls)
    assert calls[0].queries == (chunk or LENGTH)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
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


def test_compiled_model(calls):
    def run(model):
        return forward("left")(torch.compile(model, backend="eager"))

    assert_like_eager(run, "llama", num_hidden_layers=1)
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_err_no_more_than_twice_eagers(dtype):
    run = forward("left")
    exact = run(tiny("llama", using="eager"))
    ours, eager = (run(tiny("llama", using=using).to(dtype)) for using in ("anyattn", "eager"))
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


@any_cache
@pytest.mark.parametrize("padding", ["none", "left"])
def test_chunked_attention(calls, padding, cache):
    assert_like_eager(generation(padding, cache_implementation=cache), "llama4_text")
    assert (calls[0].mask.dtype, calls[0].mask.shape[2:]) == (torch.bool, (LENGTH, LENGTH))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_documents_do_not_see_each_other(kind):
    model, lengths = tiny(kind), [4, 7, 2]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed = model(TOKENS, position_ids=positions, use_cache=False).logits
    apart = torch.cat([model(part).logits for part in TOKENS.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(packed, apart, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_decoder_made_bidirectional(kind, padding):
    assert_like_eager(forward(padding, is_causal=False, use_cache=False), kind)


@any_cache
@pytest.mark.parametrize("padding", ["none", "right"])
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
def test_models_with_their_own_attention_stay_right(calls, kind, padding):
    assert_like_eager(forward(padding), kind)
    assert_like_eager(generation(padding), kind)
    assert not calls


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("output_attentions", True),
        ("cu_seq_lens_q", torch.tensor([0, 4, LENGTH])),
        ("indices", torch.zeros(3, LENGTH, 2, dtype=torch.long)),
        ("sinks", torch.zeros(3, 4, LENGTH, 1)),
        ("never_heard_of", 0),
    ],
)
def test_unhandled_keywords_are_refused_by_name(keyword, value):
    with pytest.raises(anyattn.UnsupportedError, match=f"`{keyword}`"):
        tiny("llama")(TOKENS, **{keyword: value})


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize(
    ("option", "kind", "changes"),
    [("softcap", "gemma2", {"attn_logit_softcapping": 0.1}), ("sinks", "gpt_oss", {})],
)
def test_softcap_and_sinks_go_to_the_kernel(calls, option, kind, changes, padding):
    assert_like_eager(generation(padding), kind, **changes)
    assert_no_dense_masks(calls)
    assert all(getattr(call, option) is not None for call in calls)


def test_harmless_and_unset_keywords_pass():
    run = forward("left", output_hidden_states=True, output_attentions=False, never_heard_of=None)
    assert_like_eager(run, "llama")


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

    def test_are_refused_if_the_causal_alignment_is_unknown(self):
        with pytest.raises(anyattn.UnsupportedError, match="`is_causal`"):
            self.attend(torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), is_causal=True)
