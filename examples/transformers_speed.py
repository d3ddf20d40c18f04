"""Runs SmolLM2 and MiniLM on anyattn: checks them against eager, then times them beside sdpa.

Needs `pip install ".[transformers]"`, and downloads both models on its first run.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import anyattn
from anyattn.integrations.transformers import register

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CONTENDERS = ("sdpa", "anyattn")

QUESTIONS = ("What is the capital of France?", "Explain in one sentence why the sky is blue.")
SENTENCE = "The river rose all night, and by morning the ferry could no longer reach the quay. "
EMBEDDING_BATCH = 8
EMBEDDING_TOLERANCE = 1e-5


def load(model_class: Any, name: str, dtype: str = "float32") -> Any:
    return model_class.from_pretrained(name, dtype=dtype, attn_implementation="anyattn")


def tokens_match(new_tokens: int) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    model = load(AutoModelForCausalLM, LANGUAGE_MODEL)
    ours = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)
    model.set_attn_implementation("eager")
    eager = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)

    answers = tokenizer.batch_decode(ours[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        print(f"{question} -> {answer!r}")
    same = torch.equal(ours, eager)
    print(f"SmolLM2, left-padded float32 batch: greedy tokens {verdict(same)} eager's")
    return same


def embeddings_match(batch: Any) -> bool:
    model = load(AutoModel, EMBEDDING_MODEL)
    ours = embed(model, batch)
    model.set_attn_implementation("eager")
    difference = float((ours - embed(model, batch)).abs().max())
    same = difference <= EMBEDDING_TOLERANCE
    print(
        f"MiniLM, padded float32 batch: embeddings {verdict(same)} eager's "
        f"(largest difference {difference:.1e})"
    )
    return same


def verdict(same: bool) -> str:
    return "match" if same else "DIFFER FROM"


def padded_texts(longest: int) -> Any:
    """A batch whose lengths rise evenly to `longest` tokens, or the model's limit."""
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDING_MODEL)
    longest = min(longest, tokenizer.model_max_length)
    rows = [
        tokenizer(SENTENCE * longest, truncation=True, max_length=max(length, 3))
        for length in (longest * (row + 1) // EMBEDDING_BATCH for row in range(EMBEDDING_BATCH))
    ]
    return tokenizer.pad(rows, return_tensors="pt")


def embed(model: Any, batch: Any) -> torch.Tensor:
    """The normalised mean of each text's real tokens."""
    total = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(total)


def race(label: str, model: Any, work: Callable[[], object], rounds: int, steps: int = 1) -> None:
    """Prints each contender's median time for a step. Taking turns spreads drift over both."""
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for round_number in range(rounds + 1):
        for name in reversed(CONTENDERS) if round_number % 2 else CONTENDERS:
            model.set_attn_implementation(name)
            start = time.perf_counter()
            work()
            seconds[name].append((time.perf_counter() - start) / steps)
    # The first round pays for compiling kernels and paging in weights.
    sdpa, ours = (statistics.median(seconds[name][1:]) for name in CONTENDERS)
    print(f"{label:<44}{sdpa * 1e3:>10.1f}{ours * 1e3:>12.1f}{sdpa / ours:>9.2f}x", flush=True)


def time_language_model(dtype: str, length: int, new_tokens: int, rounds: int) -> None:
    model = load(AutoModelForCausalLM, LANGUAGE_MODEL, dtype)
    sentence = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(SENTENCE).input_ids
    prompt = torch.tensor([list(itertools.islice(itertools.cycle(sentence), length))])
    prefilled: Any = None

    def prefill() -> None:
        nonlocal prefilled
        prefilled = model(prompt, logits_to_keep=1, use_cache=True)

    def decode() -> None:
        logits, cache = prefilled.logits, prefilled.cache
        for _ in range(new_tokens):
            logits = model(logits.argmax(-1), cache=cache).logits
        cache.crop(-new_tokens)

    race(f"SmolLM2 prefill, {length} tokens", model, prefill, rounds)
    race(f"SmolLM2 decode after {length}, per token", model, decode, rounds, new_tokens)


def time_embedding_model(dtype: str, batch: Any, rounds: int) -> None:
    model = load(AutoModel, EMBEDDING_MODEL, dtype)
    texts, length = batch.input_ids.shape
    race(f"MiniLM, {texts} texts padded to {length}", model, lambda: embed(model, batch), rounds)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--prompt-length", type=positive, default=2048, help="in tokens")
    parser.add_argument("--new-tokens", type=positive, default=16, help="tokens to decode")
    parser.add_argument("--rounds", type=positive, default=3, help="timed turns for each contender")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="for the timings; the checks are always in float32",
    )
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    register()
    texts = padded_texts(options.prompt_length)
    with torch.no_grad():
        if not all([tokens_match(options.new_tokens), embeddings_match(texts)]):
            return 1
        print(
            f"\n{options.dtype}, median of {options.rounds} rounds; threads: "
            f"{torch.get_num_threads()} for PyTorch, {anyattn.get_num_threads()} for anyattn"
        )
        print(f"{'end to end':<44}{'sdpa ms':>10}{'anyattn ms':>12}{'speed-up':>10}")
        time_language_model(
            options.dtype, options.prompt_length, options.new_tokens, options.rounds
        )
        time_embedding_model(options.dtype, texts, options.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
