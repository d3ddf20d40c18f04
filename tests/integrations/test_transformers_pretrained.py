"""Real models from the hub, against eager attention."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from optional import require

torch = require("torch")
transformers = require("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_speed.py"

TEXTS = [
    "The capital of France is",
    "After a long walk through the snow, the two children opened the door and saw",
    "1, 2,",
]


def download(model_class, name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer, model_class.from_pretrained(name, dtype="float32")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"could not download {name}: {error}")


@pytest.fixture(scope="module")
def smollm2():
    return download(transformers.AutoModelForCausalLM, SMOLLM2)


@pytest.fixture(scope="module")
def minilm():
    return download(transformers.AutoModel, MINILM)


@pytest.mark.parametrize("prompts", [TEXTS[:1], TEXTS], ids=["single", "left-padded"])
def test_smollm2_generates_eagers_tokens(smollm2, calls, prompts):
    tokenizer, model = smollm2
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")

    def generate(implementation):
        model.set_attn_implementation(implementation)
        return model.generate(**batch, min_new_tokens=12, max_new_tokens=12, do_sample=False)

    assert generate("anyattn").tolist() == generate("eager").tolist()
    assert len(calls) == 12 * model.config.num_hidden_layers
    assert all((call.mask is None) == (len(prompts) == 1) for call in calls)


def test_minilm_gives_eagers_embeddings(minilm, calls):
    tokenizer, model = minilm
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")

    def embed(implementation):
        model.set_attn_implementation(implementation)
        return model(**batch).last_hidden_state

    torch.testing.assert_close(embed("anyattn"), embed("eager"), atol=1e-4, rtol=0)
    padding_shape = (len(TEXTS), 1, 1, batch.input_ids.shape[1])
    assert [call.mask.shape for call in calls] == [padding_shape] * model.config.num_hidden_layers


@pytest.mark.usefixtures("smollm2", "minilm")
def test_example_checks_and_times_both_models(monkeypatch, capsys):
    arguments = ["--prompt-length", "24", "--new-tokens", "2", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    assert runpy.run_path(str(EXAMPLE))["main"]() == 0
    printed = capsys.readouterr().out
    assert "tokens match eager's" in printed
    assert "embeddings match eager's" in printed
    timed = re.findall(r"^(\w+(?: prefill| decode)?).* \d+\.\d\dx$", printed, re.MULTILINE)
    assert timed == ["SmolLM2 prefill", "SmolLM2 decode", "MiniLM"]
