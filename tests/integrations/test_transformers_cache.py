"""The cache that grows in place, against transformers' own."""

import copy
import io
import itertools
import pickle
import random

import pytest
from integrations.tiny_models import CONFIGS, DECODER, TOKENS, real_tokens, tiny
from optional import require

import anyattn

torch = require("torch")
transformers = require("transformers")
from anyattn.integrations.transformers import Cache, _buffers  # noqa: E402

pytestmark = pytest.mark.usefixtures("calls")

any_storage = pytest.mark.parametrize("dtype", [None, "int8", "float8_e4m3fn"])
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
MAMBA = {"mamba_d_state": 4, "mamba_n_heads": 4, "mamba_d_ssm": 32, "mamba_chunk_size": 4}
HYBRIDS = {
    "lfm2": {**DECODER, "layer_types": ["conv", "full_attention"]},
    "falcon_h1": {**DECODER, **MAMBA},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
}


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """So that a few tokens reach the end of a buffer."""
    monkeypatch.setattr(_buffers, "_room_after", lambda tokens: 2)
    for kind, config in HYBRIDS.items():
        monkeypatch.setitem(CONFIGS, kind, config)


def windowed_config():
    return transformers.AutoConfig.for_model("gemma2", **CONFIGS["gemma2"])


def generate(model, tokens=TOKENS, **options):
    defaults = {"max_new_tokens": 7, "do_sample": False, "output_logits": True}
    return model.generate(tokens, return_dict_in_generate=True, **defaults | options)


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)


def rounded(states, dtype):
    """What an 8-bit cache should hold, worked out in float64."""
    if dtype is None:
        return states
    scale = states.double().abs().amax(-1, keepdim=True) / (127 if dtype == "int8" else 448)
    steps = states / scale
    return (
        scale * (steps.round() if dtype == "int8" else steps.to(torch.float8_e4m3fn).double())
    ).float()


class Rounding(transformers.DynamicCache):
    def __init__(self, config, dtype):
        super().__init__(config=config)
        self.rounds_to = dtype

    def update(self, k, v, *others, **keywords):
        k, v = rounded(k, self.rounds_to), rounded(v, self.rounds_to)
        return super().update(k, v, *others, **keywords)


@pytest.mark.parametrize(
    ("kind", "beams"),
    [(kind, 1) for kind in ("gemma4_text", "llama4_text", "bart")]
    + [(kind, 2) for kind in ("gemma2", "deepseek_v32", "lfm2", "falcon_h1", "t5")],
)
def test_generate_uses_it_and_gives_the_default_caches_tokens(kind, beams):
    model = tiny(kind, SEQ2SEQ) if kind in ("bart", "t5") else tiny(kind)
    options = {"num_beams": beams, "attention_mask": real_tokens("left")}
    ours, theirs = (generate(model, cache_implementation=x, **options) for x in (None, "dynamic"))
    assert_same(ours, theirs)
    kinds = [type(getattr(x.cache, "self_attention_cache", x.cache)) for x in (ours, theirs)]
    assert kinds == [Cache, transformers.DynamicCache]


def test_a_decode_step_takes_the_short_way(calls):
    generate(tiny("mistral"), max_new_tokens=2)
    assert [hasattr(call, "layout") for call in calls] == [True, True, False, False]


def test_other_models_and_chosen_caches_are_left_alone():
    given = transformers.DynamicCache()
    assert generate(tiny("llama"), cache=given, max_new_tokens=1).cache is given
    assert generate(tiny("llama"), use_cache=False, max_new_tokens=1).cache is None
    for model in (tiny("llama", using="eager"), tiny("mamba")):
        assert type(generate(model, max_new_tokens=1).cache) is transformers.DynamicCache


@any_storage
@pytest.mark.filterwarnings("error:.*widened")
def test_assisted_decoding_and_beams_read_the_stored_values(calls, dtype):
    model, assistant = tiny("gemma2"), tiny("mistral", num_hidden_layers=1)
    assistant.generation_config.num_assistant_tokens = 3
    assistant.generation_config.assistant_confidence_threshold = 0
    for options in ({"assistant_model": assistant}, {"num_beams": 2}):
        theirs = generate(model, TOKENS[:1], cache=Rounding(model.config, dtype), **options)
        ours = generate(model, TOKENS[:1], cache=Cache(model.config, dtype), **options)
        assert_same(ours, theirs)
    assert (calls[-1].k_scale is None) == (dtype is None)


def test_an_encoder_decoder_takes_a_quantised_cache():
    model = tiny("t5", SEQ2SEQ)
    caches = (Rounding(model.config, "int8"), transformers.DynamicCache(config=model.config))
    theirs = generate(model, cache=transformers.EncoderDecoderCache(*caches))
    assert_same(generate(model, cache=Cache(model.config, "int8")), theirs)


def test_a_model_that_works_on_quantised_keys_gets_their_values():
    model = tiny("doge")
    theirs = generate(model, cache=Rounding(model.config, "int8"), max_new_tokens=2)
    with pytest.warns(UserWarning, match="widened"):
        assert_same(generate(model, cache=Cache(model.config, "int8"), max_new_tokens=2), theirs)


def pickled(cache):
    return pickle.loads(pickle.dumps(cache))


def saved(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@any_storage
@pytest.mark.parametrize("records", [False, True])
@pytest.mark.filterwarnings("ignore:.*widened")
def test_any_run_of_operations_matches_the_default_cache(dtype, records):
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    caches = [Cache(windowed_config(), dtype), Rounding(windowed_config(), dtype)]
    # PyTorch cannot unpickle a float8 tensor.
    copiers = itertools.cycle([saved if dtype == "float8_e4m3fn" else pickled, copy.deepcopy])
    batch, held = 2, []
    for cache in caches if records else ():
        cache.activate_past_recording()
    for _ in range(60):
        count = draw.choice([1, 1, 1, 2, 3, 9])
        k, v = (torch.randn(batch, 2, count, size, generator=generator) for size in (8, 4))
        with torch.inference_mode(draw.random() < 0.1), torch.no_grad():
            seen = [[cache.update(k, v, layer) for layer in (0, 1)] for cache in caches]
        if draw.random() < 0.3:
            held.append(seen)
        assert_close(*seen)
        del seen
        rows = torch.tensor(draw.choices(range(batch), k=2))
        operations = [("reorder_cache", rows), ("batch_select_indices", rows), ("copy",), ("none",)]
        operations += [("crop", -draw.randint(0, count))] * 4 * records + [("none",)] * 3
        name, *arguments = draw.choice([*operations, ("batch_repeat_interleave", 2), ("reset",)])
        if name == "copy":
            original = caches[0]
            caches[0] = next(copiers)(original)
            original.update(-k, -v, 1)
        elif name != "none":
            for cache in caches:
                getattr(cache, name)(*arguments)
        if name != "reset":
            batch = caches[1].layers[0].keys.shape[0]
            assert_close(*([(x.keys, x.values) for x in cache.layers] for cache in caches))
        for layer in (0, 1):
            assert len({cache.get_mask_sizes(1, layer) for cache in caches}) == 1
    for seen in held:  # What was handed out has not changed since.
        assert_close(*seen)


def assert_close(ours, theirs):
    values = [[each.clone() for each in layer] for layer in ours]
    torch.testing.assert_close(values, theirs, atol=1e-5, rtol=0)


@any_storage
def test_it_grows_in_place_and_a_window_stays_small(dtype):
    def memory(layer):
        keys = cache.layers[layer].keys
        return getattr(keys, "stored", keys).untyped_storage()

    cache, prompt = Cache(windowed_config(), dtype), torch.randn(1, 2, 100, 8)
    token_bytes = 2 * 8 * (1 if dtype else 4)
    for layer in (0, 1):
        cache.update(prompt, prompt, layer)
    assert [memory(layer).nbytes() // token_bytes for layer in (0, 1)] == [4 + 2, 100 + 2]
    address = memory(1).data_ptr()
    for _ in range(3):
        cache.update(prompt[:, :, :2], prompt[:, :, :2], 1)
        assert memory(1).data_ptr() == address
        cache.layers[1].crop(-2)
    for _ in range(20):
        cache.update(prompt[:, :, :1], prompt[:, :, :1], 0)
        assert memory(0).nbytes() <= (5 + 2) * token_bytes


def test_gradients_pass_through_earlier_tokens():
    def gradient(cache):
        with torch.enable_grad():
            logits = [model(piece, cache=cache).logits for piece in TOKENS.split([11, 1, 1], dim=1)]
            return torch.autograd.grad(logits[-1].sum(), model.model.embed_tokens.weight)

    model = tiny("llama", using="eager")
    torch.testing.assert_close(gradient(Cache(model.config)), gradient(transformers.DynamicCache()))
    with pytest.raises(anyattn.UnsupportedError, match="no_grad"):
        gradient(Cache(model.config, "int8"))


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_compiled_model(dtype):
    model = tiny("llama", num_hidden_layers=1)
    compiled, logits = torch.compile(model, backend="eager"), []
    for step, cache in (
        (compiled, Cache(model.config, dtype)),
        (model, Rounding(model.config, dtype)),
    ):
        model(TOKENS[:, :11], cache=cache)
        step(TOKENS[:, 11:12], cache=cache)
        logits.append(model(TOKENS[:, 12:], cache=cache).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_bad_input_is_refused_with_nothing_written():
    config, tokens = windowed_config(), torch.randn(2, 2, 3, 8)
    with pytest.raises(anyattn.InputError, match="dtype must be"):
        Cache(config, "int4")
    with pytest.raises(anyattn.InputError, match="config must be"):
        Cache(None)
    with pytest.raises(anyattn.UnsupportedError, match="cannot be quantised"):
        Cache(transformers.MambaConfig(), torch.int8)
    cache = Cache(config)
    cache.update(tokens, tokens, 1)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        cache.update(tokens[:1], tokens[:1], 1)
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([0, 2]))
    assert torch.equal(cache.layers[1].keys, tokens)
    keys, _ = Cache(config, "int8").update(tokens, tokens, 1)
    for edit in (keys.zero_, lambda: keys.__setitem__(0, 1)):
        with pytest.raises(anyattn.UnsupportedError, match="cannot be edited"):
            edit()
