"""Tiny random models in training: every parameter's gradient, dropout and checkpointing."""

import re
import runpy
import sys
from concurrent import futures
from pathlib import Path

import pytest
from integrations.tiny_models import (
    TOKENS,
    assert_no_dense_masks,
    real_tokens,
    tiny,
    torch,
    transformers,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
MODEL_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}
DROPOUT = {"llama": {"attention_dropout": 0.3}, "t5": {"dropout_rate": 0.0}}


def model_of(kind, using="anyattn", **changes):
    return tiny(kind, MODEL_CLASSES.get(kind, transformers.AutoModelForCausalLM), using, **changes)


def step(model, padding="right", seed=0):
    """The loss and the gradients. Padding's own outputs have no meaning, and get no weight."""
    mask = real_tokens(padding)
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    model.zero_grad()
    torch.manual_seed(seed)
    with torch.enable_grad():
        logits = model(TOKENS, attention_mask=mask, use_cache=False, **inputs).logits
        loss = torch.nn.functional.cross_entropy(logits[mask.bool()], TOKENS.flip(1)[mask.bool()])
        loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "padding"),
    [
        *((kind, "none") for kind in ("llama", "gpt2")),
        *((kind, "left") for kind in ("mistral", "gemma2", "gpt_oss", "llama4_text", "doge")),
        *((kind, "right") for kind in ("bert", "t5")),
    ],
)
def test_gradients_are_eagers(calls, kind, padding):
    changes = {"attn_logit_softcapping": 0.1} if kind == "gemma2" else {}
    ours, eager = (step(model_of(kind, by, **changes), padding) for by in ("anyattn", "eager"))
    torch.testing.assert_close(ours, eager, atol=2e-5, rtol=1e-3)
    assert calls


@pytest.mark.usefixtures("calls")
def test_autocast_errs_no_more_than_twice_eagers():
    def gradients(using):
        return torch.cat([x.flatten() for x in step(model_of("llama", using)).values()])

    exact = gradients("eager")
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = gradients("anyattn"), gradients("eager")
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


def test_dropout_follows_the_mode_and_the_seed(calls):
    model = model_of("llama", **DROPOUT["llama"])
    assert step(model, seed=1)["loss"] == step(model, seed=2)["loss"]
    first, again, other = (step(model.train(), seed=seed)["loss"] for seed in (1, 1, 2))
    assert first == again != other
    assert calls[-1].dropout_p == 0.3


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("kind", DROPOUT)
def test_checkpointing_changes_no_gradient_and_builds_no_mask(calls, kind, use_reentrant):
    model = model_of(kind, **DROPOUT[kind]).train()
    expected, layers = step(model), len(calls)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(step(model), expected)
    assert len(calls) == 3 * layers
    assert_no_dense_masks(calls)


def test_example_matches_sdpa_and_reports_each_run(tmp_path, monkeypatch, capsys):
    tiny("llama").save_pretrained(tmp_path)
    vocabulary = {letter: at for at, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    # A process for each run would spend its time importing.
    monkeypatch.setattr(futures, "ProcessPoolExecutor", lambda *_: futures.ThreadPoolExecutor(1))
    arguments = ["--model", str(tmp_path), "--length", "40", "--steps", "3"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    assert runpy.run_path(str(EXAMPLE))["main"]() == 0
    printed = capsys.readouterr().out
    assert "the losses match sdpa's" in printed
    rows = re.findall(r"^(\w+) +([\d.]+) +[\d.]+ +[\d.]+  (.*)$", printed, re.MULTILINE)
    losses = {(name, dropout): values for name, dropout, values in rows}
    assert list(losses) == [("sdpa", "0"), ("anyattn", "0"), ("sdpa", "0.1"), ("anyattn", "0.1")]
    assert losses["anyattn", "0"] != losses["anyattn", "0.1"]
