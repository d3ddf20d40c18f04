"""What holds on every release of transformers. `make test-transformers` runs it on older ones."""

import os

import pytest
from integrations.tiny_models import (
    CACHE,
    LENGTH,
    NEW_TOKENS,
    TOKENS,
    assert_like_eager,
    assert_no_dense_masks,
    forward,
    generate_batch,
    generation,
    positions_of,
    real_tokens,
    tiny,
    torch,
    transformers,
)

import anyattn

pytestmark = pytest.mark.usefixtures("calls")

ROWS = ([2, 10, 1], [LENGTH], [6, 7])

if release := os.environ.get("TRANSFORMERS_RELEASE"):
    assert transformers.__version__.startswith(f"{release}."), "another release was imported"


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_generation(calls, kind, cache):
    assert_like_eager(generation("left", cache_implementation=cache), kind)
    assert len(calls) == 12
    assert_no_dense_masks(calls)


@pytest.mark.filterwarnings("ignore:.*attention code of its own")
@pytest.mark.parametrize("kind", ["llama4_text", "doge", "bert", "bart", "bloom"])
def test_padding(kind):
    assert_like_eager(forward("right"), kind, transformers.AutoModel)


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
def test_packed_documents(calls, cache):
    ours, eager = (tiny("mistral", using=using) for using in ("anyattn", "eager"))
    inputs = {"position_ids": positions_of(*ROWS), "use_cache": cache is not None}
    if cache == "static":
        inputs[CACHE] = transformers.StaticCache(config=ours.config, max_cache_len=20)
    documents = TOKENS.view(1, -1).split([length for row in ROWS for length in row], dim=1)
    apart = torch.cat([eager(document).logits[0] for document in documents])
    torch.testing.assert_close(
        ours(TOKENS, **inputs).logits.flatten(0, 1), apart, atol=1e-4, rtol=0
    )
    assert_no_dense_masks(calls)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_cache_that_was_reset_is_as_new(dtype):
    model = tiny("gemma2")
    cache = {CACHE: anyattn.integrations.transformers.Cache(model.config, dtype)}
    first = model(TOKENS, **cache).logits
    cache[CACHE].reset()
    assert torch.equal(model(TOKENS, **cache).logits, first)


if not transformers.__version__.startswith(("4.", "5.0.")):  # Their batching needs a GPU.

    @pytest.mark.parametrize("kind", ["llama", "gemma2"])
    def test_continuous_batching(kind):
        results = (generate_batch(tiny(kind, using=using)) for using in ("anyattn", "eager"))
        ours, eager = ([it.generated_tokens for it in each] for each in results)
        assert ours == eager
        assert [len(tokens) for tokens in ours] == [NEW_TOKENS] * 5


def test_weights():
    def run(model):
        return model(TOKENS, real_tokens("right"), output_attentions=True).attentions

    assert_like_eager(run, "llama")


def test_a_mask_function_that_was_rewritten_is_right_as_a_dense_mask(calls, monkeypatch):
    def overlay(sliding_window):
        return lambda b, h, q, kv: q - kv < sliding_window

    monkeypatch.setattr(transformers.masking_utils, "sliding_window_overlay", overlay)
    assert_like_eager(forward("left"), "mistral")
    assert calls[0].mask.shape == (3, 1, LENGTH, LENGTH)


def test_without_the_private_step_only_packing_by_position_ids_is_lost(monkeypatch):
    from anyattn.integrations.transformers import _documents, _private

    with monkeypatch.context() as patch:
        patch.delattr(transformers.masking_utils, "_preprocess_mask_arguments")
        is_watched = _private.wrap_mask_preparation("anyattn", None)
    monkeypatch.setattr(_documents, "_masks_are_watched", is_watched)
    assert_like_eager(generation("left"), "llama")
    with pytest.raises(anyattn.UnsupportedError, match="_preprocess_mask_arguments"):
        tiny("llama")(TOKENS, position_ids=positions_of(*ROWS))
