"""Times unedited models end to end under `install()` and on PyTorch's attention, in turns.

Needs `pip install ".[transformers]" diffusers`, and downloads MiniLM on its first run. Exits with 1
if the two disagree about a result, or if anyattn missed a call.
"""

from __future__ import annotations

import argparse
import operator
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch

from anyattn.integrations.torch import install, uninstall

Work = Callable[[], torch.Tensor]
TOLERANCE = 1e-3
PAUSE_SECONDS = 0.01  # For the last contender's spinning threads to sleep.


def unet() -> Work:
    """Shaped like Stable Diffusion's, but narrower, on 32 x 32 latents and 77 text tokens."""
    model = import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(128, 256),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=256,
    )
    latents, text = torch.randn(1, 4, 32, 32), torch.randn(1, 77, 256)
    model.eval()
    return lambda: model(latents, 500, text).sample


def real_tokens(longest: int) -> torch.Tensor:
    """For eight sequences whose lengths rise evenly."""
    return torch.arange(longest) < torch.linspace(longest / 8, longest, 8)[:, None]


def encoder(longest: int) -> Work:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).eval()
    x, padding = torch.randn(8, longest, 256), ~real_tokens(longest)
    return lambda: model(x, src_key_padding_mask=padding)


def small_layer(tokens: int, *, trains: bool) -> Work:
    """On one sequence. With few tokens, little is left but the cost of the calls."""
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    x, grad_out = torch.randn(2, 1, tokens, 64)

    def step() -> torch.Tensor:
        with torch.enable_grad():
            return torch.autograd.grad(layer(x), list(layer.parameters()), grad_out)[0]

    return step if trains else partial(layer.eval(), x)


def minilm(longest: int) -> Work:
    model = import_module("transformers").AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", attn_implementation="sdpa"
    )
    real = real_tokens(longest)
    tokens = torch.randint(1000, 20000, real.shape) * real
    return lambda: model(tokens, attention_mask=real)[0][real]


CASES: dict[str, tuple[str, Callable[[], Work]]] = {
    "unet": ("diffusers UNet, one step", unet),
    "encoder": ("nn.TransformerEncoder, 8 padded to 512", partial(encoder, 512)),
    "encoder-short": ("nn.TransformerEncoder, 8 padded to 32", partial(encoder, 32)),
    "minilm": ("MiniLM, 8 padded to 256", partial(minilm, 256)),
    "minilm-short": ("MiniLM, 8 padded to 16", partial(minilm, 16)),
    "layer": ("One small layer, 8 tokens", partial(small_layer, 8, trains=False)),
    "train": ("Its training step, 512 tokens", partial(small_layer, 512, trains=True)),
    "train-short": ("Its training step, 8 tokens", partial(small_layer, 8, trains=True)),
}


def race(label: str, work: Work, rounds: int) -> bool:
    """Prints a row, and says whether it is valid."""
    expected, switch = work(), install()
    difference = float((work() - expected).norm() / expected.norm())
    seconds: dict[Callable[[], object], list[float]] = {uninstall: [], install: []}
    for round_number in range(rounds):
        for turn in reversed(seconds) if round_number % 2 else seconds:
            turn()
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            work()
            seconds[turn].append(time.perf_counter() - start)
    uninstall()
    stock, ours = map(statistics.median, seconds.values())
    speed_up = statistics.median(map(operator.truediv, *seconds.values()))
    is_valid = difference <= TOLERANCE and switch.calls > 0 and not switch.missed
    print(
        f"{label:<42}{switch.calls:>6}{stock * 1e3:>10.1f}{ours * 1e3:>12.1f}{speed_up:>9.2f}x"
        f"{difference:>12.1e}{'' if is_valid else '  INVALID'}",
        flush=True,
    )
    return is_valid


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=15, help="timed turns for each contender")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    warnings.filterwarnings("ignore", ".*nested tensors is in prototype stage")
    torch.manual_seed(0)
    print(
        f"Medians of {options.rounds} rounds in float32; threads: {torch.get_num_threads()}\n"
        f"{'end to end':<42}{'calls':>6}{'sdpa ms':>10}{'install ms':>12}{'speed-up':>10}"
        f"{'difference':>12}"
    )
    with torch.no_grad():
        cases = map(CASES.__getitem__, options.cases)
        valid = [race(label, build(), options.rounds) for label, build in cases]
    return 0 if all(valid) else 1


if __name__ == "__main__":
    sys.exit(main())
