"""Fine-tunes SmolLM2 for a few steps on anyattn and on sdpa, and compares them.

With no dropout their losses must match. Each run has a process of its own, so that the peak memory
is its own. Needs `pip install ".[transformers]"`, and downloads the model on its first run.
"""

from __future__ import annotations

import argparse
import multiprocessing
import pydoc_data.topics
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

CONTENDERS = ("sdpa", "anyattn")
LOSS_TOLERANCE = 1e-3
AMPLE_CHARACTERS_PER_TOKEN = 16


class Run(NamedTuple):
    losses: list[float]
    seconds_per_step: float
    peak_bytes: int


def train(implementation: str, dropout: float, options: argparse.Namespace) -> Run:
    # Imported here to keep the parent small: a child's peak starts from its parent's size.
    import torch
    import transformers

    from anyattn.integrations.transformers import register

    register()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype="float32",
        attn_implementation=implementation,
        attention_dropout=dropout,
    ).train()
    # Python's own language reference is text that every installation has.
    text = "\n".join(pydoc_data.topics.topics.values())
    text = text[: options.steps * options.length * AMPLE_CHARACTERS_PER_TOKEN]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    positions = torch.arange(options.steps * options.length) % len(tokens)
    optimiser = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)

    torch.manual_seed(0)
    losses, seconds = [], []
    for batch in tokens[positions].view(options.steps, 1, options.length):
        start = time.perf_counter()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    # The first step pays for compiling kernels and paging in weights.
    return Run(losses, statistics.median(seconds[1:]), peak_bytes())


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def report(implementation: str, dropout: float, options: argparse.Namespace) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        run = process.submit(train, implementation, dropout, options).result()
    print(
        f"{implementation:<10}{dropout:>7g}{run.seconds_per_step:>9.2f}"
        f"{run.peak_bytes / 1e9:>9.2f}  {' '.join(f'{loss:.4f}' for loss in run.losses)}",
        flush=True,
    )
    return run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--length", type=int, default=1024, help="tokens in each step")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--dropout", type=float, default=0.1, help="0 skips the runs with dropout")
    parser.add_argument("--learning-rate", type=float, default=5e-5, help="for AdamW")
    options = parser.parse_args()
    if options.length < 2 or options.steps < 2 or not 0 <= options.dropout < 1:
        parser.error("--length and --steps must be 2 or more, and --dropout from 0 to below 1")
    return options


def main() -> int:
    options = parse_arguments()
    print(f"{options.model}, float32, AdamW, {options.steps} steps of {options.length} tokens")
    print(f"{'attention':<10}{'dropout':>7}{'s/step':>9}{'peak GB':>9}  losses", flush=True)
    sdpa, ours = (report(name, 0.0, options) for name in CONTENDERS)
    if options.dropout:
        for name in CONTENDERS:
            report(name, options.dropout, options)
    differences = [abs(a - b) for a, b in zip(ours.losses, sdpa.losses, strict=True)]
    same = all(difference <= LOSS_TOLERANCE for difference in differences)
    print(
        f"With no dropout the losses {'match' if same else 'DIFFER FROM'} sdpa's "
        f"(largest difference {max(differences):.1e})"
    )
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
