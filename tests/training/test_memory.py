"""A training step's memory is linear in the lengths."""

from pathlib import Path

import numpy as np
import pytest
import shared_functions
from processes import linux_only, run_isolated
from training.oracle import learned, qkv

import anyattn

LENGTH = 12_000  # One byte for each score would be 144 MB.


def peak_bytes():
    """Of this program alone: `getrusage` starts from its parent's peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


def step(length, with_options):
    options = {}
    if with_options:
        relative = learned(length)
        options = {
            "mask": np.broadcast_to(np.arange(length) % 7 > 0, (length, length)),
            "bias": learned(length),
            "sinks": learned(1),
            "dropout_p": 0.1,
            "score_mod": lambda s, b, h, i, j: s.tanh() + relative[i - j],
        }
    anyattn.attention(*qkv(length, length), causal=True, **options).sum().backward()


def print_growth(with_options):
    shared_functions.start()
    anyattn.set_num_threads(2)
    step(300, with_options)
    before = peak_bytes()
    step(LENGTH, with_options)
    print(peak_bytes() - before)


@linux_only
@pytest.mark.parametrize("with_options", [False, True])
def test_peak_memory(with_options):
    assert int(run_isolated(print_growth, with_options)) < 2000 * LENGTH


def step_over_many_sequences(count):
    q, k, v = (learned(4 * count, 2, 8) for _ in "qkv")
    offsets = np.arange(count + 1) * 4
    anyattn.varlen_attention(q, k, v, offsets, offsets, bias=learned(2, 1, 1)).sum().backward()


def print_growth_over_many_sequences():
    shared_functions.start()
    step_over_many_sequences(8)
    before = peak_bytes()
    step_over_many_sequences(2048)
    print(peak_bytes() - before)


@linux_only
def test_a_bias_for_each_head_takes_no_memory_of_sequences_times_tokens():
    assert int(run_isolated(print_growth_over_many_sequences)) < 30e6
