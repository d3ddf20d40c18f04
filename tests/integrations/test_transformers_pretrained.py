"""Real models from the hub, against eager attention."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from integrations.tiny_models import assert_no_dense_masks
from optional import require

torch = require("torch")
transformers = require("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
T5 = "google-t5/t5-small"
EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_speed.py"

NEW_TOKENS = 3
TEXTS = [
    "The capital of France is",
    "After a long walk through the snow, the two children opened the door and saw",
    "1, 2,",
]


def download(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"could not download {name}: {error}")


def padded_texts(name, side):
    tokenizer = download(transformers.AutoTokenizer, name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")


def assert_like_eager(model_class, name, run):
    model = download(model_class, name, dtype="float32", attn_implementation="anyattn")
    ours = run(model)
    model.set_attn_implementation("eager")
    eager = run(model)
    assert (ours - eager).norm() < 2e-5 * eager.norm()
    assert torch.equal(ours.argmax(-1), eager.argmax(-1))


def generation(**inputs):
    def run(model):
        # Whisper's own `generate` adds passes that find the language and cut up long audio.
        result = transformers.GenerationMixin.generate(
            model,
            **inputs,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(result.logits)

    return run


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize(("name", "layers"), [(SMOLLM2, 30), (GPT2, 12)])
def test_language_models_generate_from_a_left_padded_batch(calls, name, layers):
    run = generation(**padded_texts(name, "left"))
    assert_like_eager(transformers.AutoModelForCausalLM, name, run)
    assert len(calls) == NEW_TOKENS * layers
    assert_no_dense_masks(calls)


def test_minilm_embeds_a_right_padded_batch(calls):
    batch = padded_texts(MINILM, "right")
    assert_like_eager(transformers.AutoModel, MINILM, lambda model: model(**batch)[0])
    assert [call.mask.shape for call in calls] == [(3, 1, 1, batch.input_ids.shape[1])] * 6


def test_vit_classifies_an_image(calls):
    model_class = transformers.AutoModelForImageClassification
    assert_like_eager(model_class, VIT, lambda model: model(noise(1, 3, 224, 224)).logits)
    assert [(call.keys, call.mask) for call in calls] == [(197, None)] * 12


def test_whisper_transcribes(calls):
    run = generation(input_features=noise(1, 80, 3000))
    assert_like_eager(transformers.AutoModelForSpeechSeq2Seq, WHISPER, run)
    assert {(1500, 1500), (1, 1500), (1, 2)} <= {(call.queries, call.keys) for call in calls}
    assert all(call.mask is None for call in calls)


def test_t5_translates_a_right_padded_batch(calls):
    run = generation(**padded_texts(T5, "right"))
    assert_like_eager(transformers.AutoModelForSeq2SeqLM, T5, run)
    assert all(call.bias is not None for call in calls[:6])
    assert_no_dense_masks(calls)


def test_example_times_the_chosen_cases(monkeypatch, capsys):
    for name in (GPT2, MINILM):
        download(transformers.AutoConfig, name)
    arguments = "--prompt-length 9 --rounds 1 --seconds 0 --cases gpt2 minilm"
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments.split()])
    assert runpy.run_path(str(EXAMPLE))["main"]() == 0
    timed = re.findall(r"^([\w-]+).* \d+\.\d\dx +\S+$", capsys.readouterr().out, re.MULTILINE)
    assert timed == ["GPT-2", "MiniLM"]
