"""Masks reach the kernel as structure: packed batches, overlays, and no Sq x Sk tensor."""

from functools import partial
from itertools import accumulate

import pytest
from integrations.tiny_models import (
    LENGTH,
    TOKENS,
    assert_like_eager,
    forward,
    positions_of,
    real_tokens,
    tiny,
    torch,
    transformers,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

import anyattn

pytestmark = pytest.mark.usefixtures("calls")

ROWS = ([2, 10, 1], [LENGTH], [6, 7])
OFFSETS = torch.tensor([0, *accumulate(length for row in ROWS for length in row)])
BY_POSITIONS = {"position_ids": positions_of(*ROWS), "use_cache": False}
WITH_CACHE = BY_POSITIONS | {"use_cache": True}
BY_OFFSETS = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
BATCHES = {
    "plain": {},
    "left": {"attention_mask": real_tokens("left")},
    "right": {"attention_mask": real_tokens("right")},
    "position_ids": BY_POSITIONS,
    "cached": WITH_CACHE,
    "offsets": BY_OFFSETS,
    "both": BY_POSITIONS | BY_OFFSETS,
}


class SquareTensors(TorchDispatchMode):
    """Counts the tensors that PyTorch makes with one axis of queries and one of keys."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        shapes = (x.shape for x in tree_leaves(result) if type(x) is torch.Tensor)
        self.count += sum(shape.count(LENGTH) > 1 for shape in shapes)
        return result


@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        *(("gemma2", batch) for batch in ("plain", "left", "position_ids", "cached", "offsets")),
        *(("llama4_text", batch) for batch in ("left", "both")),
        ("modernbert", "right"),
    ],
)
def test_a_training_step_makes_no_square_tensor(kind, batch):
    def count(using):
        model = tiny(kind, transformers.AutoModel, using)
        with torch.enable_grad(), SquareTensors() as seen:
            model(TOKENS, **BATCHES[batch])[0].sum().backward()
        return seen.count

    assert count("anyattn") == 0
    assert batch != "plain" or count("eager") > 0


@pytest.mark.parametrize("last", [1, 3])
def test_gemma4_drops_rows_of_its_mask_without_building_it(calls, last):
    def run(model):
        return model(TOKENS, attention_mask=real_tokens("left"), logits_to_keep=last).logits

    assert_like_eager(run, "gemma4_text")
    assert calls[-1].queries == last
    model = tiny("gemma4_text")
    with SquareTensors() as seen:
        run(model)
    assert seen.count == 0


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize(
    "overlay", [{}, {"and_mask_function": lambda b, h, q, kv: (q - kv) % 2 == 0}], ids=len
)
def test_slices_of_a_mask_keep_its_meaning(overlay, is_edited):
    q, k = torch.randn(2, 3, 2, LENGTH, 8)
    ours, eager = (
        masking_utils.create_chunked_causal_mask(
            tiny("llama4_text", using=using).config, q[:, 0], None, None, **overlay
        )[:, :, 2:11]
        for using in ("anyattn", "eager")
    )
    attend = transformers.AttentionInterface()["anyattn"]

    def run(mask):
        rows = mask[:, :, 1:-2, :LENGTH]
        if is_edited:
            mask[..., 0] = 0
        return attend(None, q[:, :, :6], k, k, rows)[0]

    torch.testing.assert_close(run(ours), run(eager))


def test_building_a_large_mask_is_announced():
    create = partial(masking_utils.create_causal_mask, tiny("llama").config)
    arguments = torch.zeros(1, 1024, 8), None, None
    with pytest.warns(UserWarning, match="rule of its own"):
        create(*arguments, or_mask_function=lambda b, h, q, kv: kv < 3)
    mask = create(*arguments)
    with pytest.warns(UserWarning, match="reads its mask's values"):
        mask.clone()


def with_gradients(model, run):
    with torch.enable_grad():
        out = run()
        loss = (out * torch.linspace(-1, 1, out.numel()).view_as(out)).sum()
        return out, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("gemma2", BY_POSITIONS),
        ("gemma2", BY_OFFSETS | {"position_ids": positions_of(*ROWS)}),
        ("llama4_text", BY_POSITIONS | BY_OFFSETS),
        ("modernbert", BY_OFFSETS),
        *((kind, WITH_CACHE) for kind in ("gemma2", "gpt2", "llama4_text")),
        ("mistral", WITH_CACHE | {"attention_mask": real_tokens("none")}),
        *((kind, {"position_ids": positions_of(*ROWS)}) for kind in ("bert", "modernbert")),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_packed_documents_are_as_eager_gives_them_apart(kind, inputs):
    ours, eager = (tiny(kind, transformers.AutoModel, using) for using in ("anyattn", "eager"))
    documents = TOKENS.view(1, -1).split(OFFSETS.diff().tolist(), dim=1)
    torch.testing.assert_close(
        with_gradients(ours, lambda: ours(TOKENS, **inputs)[0].flatten(0, 1)),
        with_gradients(eager, lambda: torch.cat([eager(part)[0][0] for part in documents])),
        atol=3e-4,
        rtol=1e-3,
    )


def padded_documents(side):
    """Each row's real tokens hold two documents. Padding has the lowest position too."""
    real, positions = real_tokens(side).bool(), torch.zeros_like(TOKENS)
    rows = [[2, int(count) - 2] for count in real.sum(1)]
    lengths = [length for row in rows for length in row]
    positions[real] = positions_of(lengths)[0]
    return real, positions, lengths


@pytest.mark.parametrize(
    ("kind", "side"),
    [
        *((kind, side) for kind in ("gemma2", "modernbert") for side in ("left", "right")),
        *((kind, "right") for kind in ("bert", "llama4_text", "doge")),
    ],
)
def test_documents_stay_apart_beside_padding(kind, side):
    real, positions, lengths = padded_documents(side)
    ours, eager = (tiny(kind, transformers.AutoModel, using) for using in ("anyattn", "eager"))
    torch.testing.assert_close(
        ours(TOKENS, attention_mask=real, position_ids=positions)[0][real],
        torch.cat([eager(part[None])[0][0] for part in TOKENS[real].split(lengths)]),
        atol=1e-4,
        rtol=0,
    )


def test_chunks_of_documents_after_left_padding_are_refused():
    real, positions, _ = padded_documents("left")
    with pytest.raises(anyattn.UnsupportedError, match="pad this batch on the right"):
        tiny("llama4_text")(TOKENS, attention_mask=real, position_ids=positions)


def test_position_ids_count_when_given_by_place_and_only_in_their_own_call():
    ours, eager = (tiny("modernbert", transformers.AutoModel, x) for x in ("anyattn", "eager"))
    packed = ours(TOKENS, None, positions_of(*ROWS))[0]
    torch.testing.assert_close(packed, ours(TOKENS, **BY_OFFSETS)[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours(TOKENS)[0], eager(TOKENS)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["mistral", "llama4_text", "doge", "falcon", "gemma4_text"])
def test_documents_stay_apart_in_any_empty_cache(kind, cache):
    ours, eager = (tiny(kind, using=using) for using in ("anyattn", "eager"))
    inputs = {"cache": transformers.StaticCache(ours.config, 20)} if cache == "static" else {}
    torch.testing.assert_close(
        ours(TOKENS, **WITH_CACHE, **inputs, logits_to_keep=9).logits,
        eager(TOKENS, **BY_POSITIONS).logits[:, -9:],
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_documents_stay_apart_if_only_the_layer_is_given_position_ids(is_causal):
    attend, x = transformers.AttentionInterface()["anyattn"], torch.randn(3, 2, LENGTH, 8)
    out, _ = attend(None, x, x, x, None, is_causal=is_causal, position_ids=positions_of(*ROWS))
    flat = [x.transpose(1, 2).flatten(0, 1)] * 3
    exact = anyattn.varlen_attention(*flat, OFFSETS, OFFSETS, causal=is_causal, backend="reference")
    torch.testing.assert_close(out.flatten(0, 1), exact)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_documents_do_not_divide_an_encoders_output_of_the_same_length(kind):
    def run(using, inputs):
        model = tiny(kind, using=using, is_decoder=True, add_cross_attention=True)
        return model(TOKENS, encoder_hidden_states=torch.randn(3, LENGTH, 32), **inputs).logits

    ours, eager = run("anyattn", WITH_CACHE), run("eager", BY_POSITIONS)
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


def test_positions_that_skip_or_are_padded_mark_no_document():
    real = real_tokens("holes")
    skipping, padded = 3 * torch.arange(LENGTH)[None], (real.cumsum(-1) - 1) * real
    assert_like_eager(lambda model: model(TOKENS, position_ids=skipping).logits, "llama")
    assert_like_eager(forward("holes", position_ids=padded), "llama")


def test_documents_after_cached_tokens_are_refused_on_anyattn_alone():
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        model(TOKENS, cache=cache)
        return model(TOKENS, cache=cache, **WITH_CACHE).logits

    with pytest.raises(anyattn.UnsupportedError, match="packs several documents"):
        run(tiny("llama"))
    assert run(tiny("llama", using="eager")).shape[1] == LENGTH


@pytest.mark.parametrize("with_offsets", [False, True])
def test_the_flattening_collators_batch_has_the_loss_of_a_padded_one(with_offsets):
    real = real_tokens("right").bool()
    features = [{"input_ids": row[keep]} for row, keep in zip(TOKENS, real, strict=True)]
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=with_offsets, return_seq_idx=with_offsets
    )
    eager = tiny("mistral", using="eager")(TOKENS, real, labels=torch.where(real, TOKENS, -100))
    torch.testing.assert_close(tiny("mistral")(**collate(features)).loss, eager.loss)


def test_packed_cross_attention():
    q, k = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 9, 8)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 3, 5]), "cu_seq_lens_k": torch.tensor([0, 2, 9])}
    out, _ = transformers.AttentionInterface()["anyattn"](None, q, k, k, None, **offsets)
    q, k = q[0].transpose(0, 1), k[0].transpose(0, 1)
    expected = anyattn.varlen_attention(q, k, k, *offsets.values(), backend="reference")
    torch.testing.assert_close(out[0], expected)


@pytest.mark.parametrize(
    ("q_offsets", "k_offsets", "error", "message"),
    [
        ([0, 13, 26, 39], None, anyattn.InputError, "cu_seq_lens_k is missing"),
        ([0, 13, 26], [0, 13, 26], anyattn.InputError, "end at this layer's 39 tokens"),
        ([0, 26, 13, 39], [0, 13, 26, 39], anyattn.InputError, "never decrease"),
        ([0, 20, 39], [0, 20, 39], anyattn.InputError, "at each row"),
        ([0, 13, 26, 39], [0, 4, 13, 26, 39], anyattn.InputError, "marks 3 sequences"),
        ([0, 5, 13, 26, 39], [0, 4, 13, 26, 39], anyattn.UnsupportedError, "line up"),
        ([0, 5, 13, 26, 39], [0, 5, 13, 26, 39], anyattn.UnsupportedError, "restart the chunks"),
    ],
)
def test_offsets_that_cannot_be_followed_are_refused(q_offsets, k_offsets, error, message):
    with pytest.raises(error, match=message):
        tiny("llama4_text")(
            TOKENS,
            cu_seq_lens_q=torch.tensor(q_offsets),
            cu_seq_lens_k=k_offsets and torch.tensor(k_offsets),
        )


IMAGES = torch.tensor([-1, 0, 0, 0, -1, -1, 1, 1, 1, 1, 1, 1, -1]).expand(3, -1)


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize(
    ("overlay", "is_known"),
    [
        ({"block_sequence_ids": IMAGES}, True),
        ({"and_mask_function": masking_utils.sliding_window_overlay(3)}, True),
        ({"and_mask_function": lambda b, h, q, kv: (q - kv) % 2 == 0}, False),
        ({"or_mask_function": lambda b, h, q, kv: kv < 3}, False),
    ],
    ids=["images", "second window", "unknown and", "unknown or"],
)
def test_overlays(calls, overlay, is_known, packed):
    positions = positions_of(*ROWS) if packed else None
    padding = None if packed else real_tokens("holes")

    def run(model):
        mask = masking_utils.create_sliding_window_causal_mask(
            model.config, model.model.embed_tokens(TOKENS), padding, None, positions, **overlay
        )
        logits = model(TOKENS, attention_mask=mask).logits
        return logits if packed else logits[padding.bool()], mask == 0

    assert_like_eager(run, "mistral")
    assert (calls[0].mask_mod is not None) == is_known


def test_reading_the_mask_as_a_boolean_one_is_refused():
    mask = masking_utils.create_causal_mask(tiny("llama").config, torch.zeros(1, 5, 8), None, None)
    with pytest.raises(anyattn.UnsupportedError, match="boolean"):
        mask.logical_not()
