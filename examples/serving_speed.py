"""Times decoding, `generate()` and `generate_batch` on anyattn, beside sdpa at its best.

Needs `pip install ".[transformers]"`, and downloads SmolLM2 on its first run. The contenders take
turns, and a speed-up is the median of the rounds' ratios. Exits with 1 if a result is wrong.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, StaticCache

import anyattn
from anyattn.integrations.transformers import Cache, register

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTISED = ("int8", "float8_e4m3fn")
OURS = "anyattn"
# For the logits' relative error. In 8 bits, the new token may round the other way than in float64.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15, "int8": 0.15, "float8_e4m3fn": 0.15}

# Each makes an empty cache from a config and the most tokens that it will hold.
CACHES: dict[str, Callable[[Any, int], Any]] = {
    "sdpa, dynamic cache": lambda config, _: DynamicCache(config=config),
    "sdpa, static cache": lambda config, most: StaticCache(config, most),
    OURS: lambda config, _: Cache(config),
    "anyattn, int8": lambda config, _: Cache(config, "int8"),
    "anyattn, float8_e4m3fn": lambda config, _: Cache(config, "float8_e4m3fn"),
}
PLAIN, EIGHT_BITS = list(CACHES)[:3], list(CACHES)[2:]


class Race(NamedTuple):
    label: str
    model: Any
    works: dict[str, Callable[[], Any]]
    """By a name that starts with the attention implementation."""
    tokens: int
    is_right: Callable[[str, Any], bool]


def run(race: Race, rounds: int) -> None:
    def turn(name: str) -> tuple[float, Any]:
        race.model.set_attn_implementation(name.partition(",")[0])
        time.sleep(0.02)  # Lets the last contender's spinning workers sleep.
        start = time.perf_counter()
        result = race.works[name]()
        return time.perf_counter() - start, result

    names = list(race.works)
    for name in names:  # This also compiles kernels and pages in weights.
        if not race.is_right(name, turn(name)[1]):
            sys.exit(f"{race.label}: the result of {name} is wrong")
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[::-1] if number % 2 else names:
            seconds[name].append(turn(name)[0])
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best = min((x for x in names if x.startswith("sdpa")), key=medians.__getitem__, default=OURS)
    print(f"\n{race.label} ({str(race.model.dtype).removeprefix('torch.')}, {rounds} rounds)")
    for name, median in medians.items():
        ratio = statistics.median(x / y for x, y in zip(seconds[best], seconds[name], strict=True))
        verdict = f"{ratio:7.2f}x over {best}" if name.startswith(OURS) and name != best else ""
        print(f"  {name:<28}{median * 1e3:9.1f} ms{race.tokens / median:8.1f} tokens/s{verdict}")
    sys.stdout.flush()


@cache
def qwen_shape() -> Any:
    """Qwen3-0.6B's shape with a quarter of its layers and vocabulary, and random weights."""
    config = transformers.AutoConfig.for_model(
        "qwen3",
        vocab_size=38_000,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=7,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]


@cache
def smollm2(dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, attn_implementation=OURS)


@cache
def prose() -> torch.Tensor:
    """`(1, tokens)` of English that every Python has: its language reference."""
    text = " ".join(" ".join(topics[x] for x in ("types", "execmodel", "specialnames")).split())
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    return torch.tensor([tokenizer(text, truncation=True, max_length=8192).input_ids])


def filled(empty: Any, layers: Sequence[Any]) -> Any:
    for index, (keys, values, *_) in enumerate(layers):
        empty.update(keys, values, index)
    return empty


def as_stored(states: torch.Tensor, kind: str) -> torch.Tensor:
    """In float64, the values that a cache of this kind holds for `states`."""
    if kind not in QUANTISED:
        return states.double()
    stored, scale = anyattn.quantise(states, kind)
    return torch.mul(stored.double(), scale.double())


def one_step(label: str, model: Any, batch: int, context: int, names: list[str]) -> Race:
    """A decode step over caches of random data, checked against float64."""
    config = model.config
    shape = (batch, config.num_key_value_heads, context, config.head_dim)
    # Keys this large make attention sharp, so that an error in it shows in the logits.
    k, v = ((torch.randn(shape) * size).to(model.dtype) for size in (2, 1))
    token, layers = torch.randint(config.vocab_size, (batch, 1)), config.num_hidden_layers
    exact = copy.deepcopy(model).double()
    exact.set_attn_implementation("sdpa")

    def reference(name: str) -> Any:
        # A model on random caches magnifies any rounding, so float64 gets the values as stored.
        held: Any = DynamicCache()
        rounded, update = partial(as_stored, kind=name.partition(", ")[2]), held.update
        held.update = lambda keys, values, index, **_: update(rounded(keys), rounded(values), index)
        return exact(token, cache=filled(held, [(k, v)] * layers)).logits

    def step(held: Any) -> Any:
        logits = model(token, cache=held).logits
        held.crop(-1)
        return logits

    def is_right(name: str, logits: torch.Tensor) -> bool:
        expected = reference(name)
        tolerance = TOLERANCES.get(name.partition(", ")[2]) or TOLERANCES[model.dtype]
        return bool((logits - expected).norm() < tolerance * expected.norm())

    caches = {x: filled(CACHES[x](config, context + 1), [(k, v)] * layers) for x in names}
    works: dict[str, Any] = {name: partial(step, held) for name, held in caches.items()}
    return Race(f"{label}: a token at {batch} x {context}", model, works, batch, is_right)


def agrees(model: Any) -> Callable[[str, Any], bool]:
    """Greedy tokens must be the first contender's. In 16 bits, near ties soon part them."""
    seen = []

    def is_right(name: str, rows: list[list[int]]) -> bool:
        seen.append([row if model.dtype == torch.float32 else len(row) for row in rows])
        return seen[-1] == seen[0]

    return is_right


def greedy(model: Any, prompt: torch.Tensor, count: int, **options: Any) -> Any:
    never = model.config.vocab_size
    options = {"attention_mask": torch.ones_like(prompt), "eos_token_id": never, **options}
    out = model.generate(prompt, max_new_tokens=count, do_sample=False, **options)
    return out[:, -count:].tolist()


def step(options: argparse.Namespace) -> None:
    for batch, context in ((8, 2000), (1, 8000)):
        run(one_step("Qwen3's shape", qwen_shape(), batch, context, PLAIN), options.rounds)


def short(options: argparse.Namespace) -> None:
    model, count = smollm2(options.dtype), options.new_tokens
    works: dict[str, Any] = {
        name: partial(greedy, model, prose()[:, :32], count, cache_implementation=kind)
        for name, kind in zip(PLAIN, ("dynamic", "static", None), strict=True)
    }
    label = f"SmolLM2: generate() {count} tokens from a prompt of 32"
    run(Race(label, model, works, count, agrees(model)), options.rounds)


def long(options: argparse.Namespace) -> None:
    model, count, context = smollm2(options.dtype), options.new_tokens, options.context
    prompt = prose()[:, : context + 1]
    model.set_attn_implementation(OURS)
    layers = list(model(prompt[:, :-1], logits_to_keep=1).cache)

    def resume(held: Any) -> Any:
        tokens = greedy(model, prompt, count, cache=held)
        held.crop(-count)
        return tokens

    caches = {name: filled(CACHES[name](model.config, context + count), layers) for name in PLAIN}
    works: dict[str, Any] = {name: partial(resume, held) for name, held in caches.items()}
    label = f"SmolLM2: generate() {count} tokens after {context} cached ones"
    run(Race(label, model, works, count, agrees(model)), options.rounds)


def batch(options: argparse.Namespace) -> None:
    model, count = smollm2(options.dtype), options.new_tokens
    lengths = [16, 200, 48, 120, 256, 24, 80, 160]
    pieces = prose()[0, : sum(lengths)].split(lengths)  # type: ignore[no-untyped-call]
    settings = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)  # type: ignore[no-untyped-call]

    def continuous(step_tokens: int) -> Any:
        sizes = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=64, max_batch_tokens=step_tokens
        )
        results = model.generate_batch([piece.tolist() for piece in pieces], settings, sizes)
        return [result.generated_tokens for result in results.values()]

    padded = torch.nn.utils.rnn.pad_sequence(list(pieces), True, -1, padding_side="left")
    works: dict[str, Any] = {
        "sdpa, padded generate()": partial(
            greedy, model, padded.clamp(min=0), count, attention_mask=(padded >= 0).long()
        ),
        # sdpa scores every query of a step against every request's keys, so small steps suit it.
        "sdpa, generate_batch": partial(continuous, 256),
        "anyattn, generate_batch": partial(continuous, 1024),
    }
    label = f"SmolLM2: {count} tokens for each of {len(lengths)} prompts of 16 to 256"
    rounds = max(options.rounds // 3, 1)
    run(Race(label, model, works, count * len(lengths), agrees(model)), rounds)


def quantised(options: argparse.Namespace) -> None:
    model, text = smollm2(options.dtype), prose()[:, : min(options.context, 512)]
    model.set_attn_implementation(OURS)
    print(f"\nSmolLM2: the cache after {text.shape[1]} tokens of English")
    for dtype in (None, *QUANTISED):
        held: Any = Cache(model.config, dtype)
        log_probabilities = model(text, cache=held).logits[0].float().log_softmax(-1)
        if dtype is None:
            exact = log_probabilities
        divergence = (exact.exp() * (exact - log_probabilities)).sum(-1).mean()
        states = [each for layer in held.layers for each in (layer.keys, layer.values)]
        parts = (
            [getattr(x, name) for x in states for name in ("stored", "scale")] if dtype else states
        )
        kib = sum(part.nbytes for part in parts) / text.shape[1] / 1024
        print(f"  {dtype or options.dtype:<28}{kib:9.1f} KiB a token, mean KL {divergence:.5f}")
    run(one_step("SmolLM2", model, 1, options.context, EIGHT_BITS), options.rounds)
    run(
        one_step("Qwen3's shape", qwen_shape(), 8, options.context // 2, EIGHT_BITS), options.rounds
    )


PARTS = {part.__name__: part for part in (step, short, long, batch, quantised)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="what to time")
    add("--rounds", type=int, default=9, help="timed turns each; `batch` takes a third as many")
    add("--new-tokens", type=int, default=16, help="tokens to generate")
    add("--context", type=int, default=4000, help="cached tokens for `long` and `quantised`")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="SmolLM2's")
    options = parser.parse_args()
    if min(options.rounds, options.new_tokens) < 1 or not 2 <= options.context <= 8000:
        parser.error("--rounds and --new-tokens must be positive, and --context from 2 to 8000")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    register()
    torch.manual_seed(0)
    print(
        f"Threads: {torch.get_num_threads()} for PyTorch, {anyattn.get_num_threads()} for anyattn"
    )
    with torch.no_grad():
        for name in options.parts:
            PARTS[name](options)


if __name__ == "__main__":
    main()
