"""Times six pretrained models end to end on anyattn and on sdpa, which take turns.

Needs `pip install ".[transformers]"`, and downloads each model on its first run. Exits with 1 if
the two disagree about a result. `--compiled` times compiled decoding instead, and needs a C++
compiler.
"""

from __future__ import annotations

import argparse
import itertools
import operator
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import anyattn
from anyattn.integrations.transformers import register

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
T5 = "google-t5/t5-small"

CONTENDERS = ("sdpa", "anyattn")
SENTENCE = "The river rose all night, and by morning the ferry could no longer reach the quay. "
TEXTS_IN_A_BATCH = 8
# For the relative difference between the contenders' results, after every layer's rounding.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


class Case(NamedTuple):
    label: str
    model: Any
    work: Callable[[], torch.Tensor]
    steps: int = 1
    warm_up: Callable[[], object] | None = None
    """A shorter stand-in for `work`, for the untimed first turn."""


def tokens_of(name: str, length: int) -> torch.Tensor:
    sentence = AutoTokenizer.from_pretrained(name)(SENTENCE, add_special_tokens=False).input_ids
    return torch.tensor([list(itertools.islice(itertools.cycle(sentence), length))])


def prefill(label: str, name: str, options: argparse.Namespace) -> Case:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype or "float32")
    length = min(options.prompt_length, model.config.max_position_embeddings)
    prompt = tokens_of(name, length)
    return Case(
        f"{label} prefill, {length} tokens",
        model,
        lambda: model(prompt, logits_to_keep=1).logits,
        warm_up=lambda: model(prompt[:, :512], logits_to_keep=1),
    )


def decode(options: argparse.Namespace) -> Case:
    """With the cache that `generate` uses by default. Both contenders get the same tokens."""
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=options.dtype or "bfloat16", attn_implementation="anyattn"
    )
    length, steps = options.prompt_length, options.new_tokens
    prompt, following = tokens_of(SMOLLM2, length + steps).tensor_split([length], dim=1)
    cache = model(prompt, logits_to_keep=1).cache

    def work() -> torch.Tensor:
        logits = [model(token, cache=cache).logits for token in following.unsqueeze(-1).unbind(1)]
        cache.crop(-steps)
        return torch.cat(logits)

    return Case(f"SmolLM2 decode after {length}, per token", model, work, steps)


def compiled_decode(options: argparse.Namespace) -> Case:
    """A random Llama with four of SmolLM2's layers, as one graph over a static cache."""
    length, steps = options.prompt_length, options.new_tokens
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=4096,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=length + steps,
    )
    model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        config, dtype=options.dtype or "float32", attn_implementation="anyattn"
    ).eval()
    cache = transformers.StaticCache(config, max_cache_len=length + steps)
    model(torch.randint(config.vocab_size, (1, length)), cache=cache, logits_to_keep=1)
    following = torch.randint(config.vocab_size, (steps, 1, 1)).unbind()
    step = torch.compile(model, fullgraph=True)

    def work() -> torch.Tensor:
        logits = [step(token, cache=cache).logits for token in following]
        cache.crop(-steps)
        return torch.cat(logits)

    return Case(f"Compiled Llama after {length}, per token", model, work, steps)


def whisper(options: argparse.Namespace) -> Case:
    model = AutoModel.from_pretrained(WHISPER, dtype=options.dtype or "float32")
    spectrogram = torch.rand(1, model.config.num_mel_bins, 3000, dtype=model.dtype) * 2 - 1
    return Case("whisper-tiny encoder, 30 s", model, lambda: model.encoder(spectrogram)[0])


def minilm(options: argparse.Namespace) -> Case:
    """A batch whose lengths rise evenly to the longest."""
    model = AutoModel.from_pretrained(MINILM, dtype=options.dtype or "float32")
    longest = min(options.prompt_length, model.config.max_position_embeddings)
    lengths = torch.linspace(longest / TEXTS_IN_A_BATCH, longest, TEXTS_IN_A_BATCH)
    real = torch.arange(longest) < lengths[:, None]
    texts = torch.where(real, tokens_of(MINILM, longest), model.config.pad_token_id)
    return Case(
        f"MiniLM, {TEXTS_IN_A_BATCH} texts padded to {longest}",
        model,
        lambda: model(texts, attention_mask=real)[0][real],
    )


def vit(options: argparse.Namespace) -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained(
        VIT, dtype=options.dtype or "float32"
    )
    image = torch.rand(1, 3, 224, 224, dtype=model.dtype) * 2 - 1
    return Case("ViT-base, one image", model, lambda: model(image).logits)


def t5(options: argparse.Namespace) -> Case:
    model = AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=options.dtype or "float32")
    source = tokens_of(T5, min(options.prompt_length, 512))
    target = source[:, :128]
    return Case(
        f"t5-small, {source.shape[1]} tokens to {target.shape[1]}",
        model,
        lambda: model(source, decoder_input_ids=target).logits,
    )


CASES: dict[str, Callable[[argparse.Namespace], Case]] = {
    "prefill": partial(prefill, "SmolLM2", SMOLLM2),
    "decode": decode,
    "whisper": whisper,
    "gpt2": partial(prefill, "GPT-2", GPT2),
    "minilm": minilm,
    "vit": vit,
    "t5": t5,
}


def race(case: Case, least_rounds: int, least_seconds: float) -> bool:
    """Prints a row, and says whether the results agree. Taking turns spreads drift over both."""
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    results = {}
    for name in CONTENDERS:  # Compiles kernels and pages in weights.
        case.model.set_attn_implementation(name)
        (case.warm_up or case.work)()
    deadline = time.perf_counter() + least_seconds
    for round_number in itertools.count(1):
        for name in reversed(CONTENDERS) if round_number % 2 else CONTENDERS:
            case.model.set_attn_implementation(name)
            start = time.perf_counter()
            results[name] = case.work()
            seconds[name].append((time.perf_counter() - start) / case.steps)
        if round_number >= least_rounds and time.perf_counter() >= deadline:
            break
    sdpa, ours = map(statistics.median, seconds.values())
    speed_up = statistics.median(map(operator.truediv, *seconds.values()))
    expected, result = (results[name].double() for name in CONTENDERS)
    difference = float((result - expected).norm() / expected.norm())
    agree = difference <= TOLERANCES[case.model.dtype]
    print(
        f"{case.label:<38}{str(case.model.dtype).removeprefix('torch.'):<9}{round_number:>6}"
        f"{sdpa * 1e3:>10.1f}{ours * 1e3:>12.1f}{speed_up:>9.2f}x{difference:>12.1e}"
        f"{'' if agree else '  TOO LARGE'}",
        flush=True,
    )
    return agree


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="the rows to time")
    add("--compiled", action="store_true", help="time compiled decoding, and none of those")
    add("--prompt-length", type=positive, default=4096, help="in tokens, up to a model's limit")
    add("--new-tokens", type=positive, default=16, help="tokens to decode")
    add("--rounds", type=positive, default=3, help="the fewest timed turns for each contender")
    add("--seconds", type=float, default=8, help="a case goes on for at least this long")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="for every case; without it, bfloat16 for decode and float32 for the others",
    )
    options = parser.parse_args()
    if not 0 <= options.seconds <= 3600:
        parser.error("--seconds must lie from 0 to 3600")
    return options


def main() -> int:
    options = parse_arguments()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    register()
    torch.manual_seed(0)
    print(
        f"Medians of the rounds' times and ratios; threads: {torch.get_num_threads()} for PyTorch, "
        f"{anyattn.get_num_threads()} for anyattn\n"
        f"{'end to end':<38}{'dtype':<9}{'rounds':>6}"
        f"{'sdpa ms':>10}{'anyattn ms':>12}{'speed-up':>10}{'difference':>12}"
    )
    cases = [compiled_decode] if options.compiled else [CASES[name] for name in options.cases]
    with torch.no_grad():
        agree = [race(make(options), options.rounds, options.seconds) for make in cases]
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
