"""PyTorch's FlexAttention, compiled, on as many queries as keys."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

from anyattn._core.errors import UnsupportedError
from anyattn.workbench._bench.contenders import Contender
from anyattn.workbench._bench.tensors import tensor, through
from anyattn.workbench._bench.workload import Runnable, Workload

VERSION = str(torch.__version__)

# The mask's blocks are also the kernel's tiles: small ones skip more, large ones multiply faster.
BLOCK_SIZES = (64, 128, 256)
_GPU_BLOCK_SIZE = 128


def check_available() -> None:
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    if shutil.which(compiler) is None:
        raise UnsupportedError(f"it needs a C++ compiler, and {compiler} is not installed")


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    torch.set_num_threads(threads)
    # PyTorch compiles one function only eight times, so the last case's forms must go.
    torch.compiler.reset()
    for block_size in (_GPU_BLOCK_SIZE,) if workload.device == "cuda" else BLOCK_SIZES:
        yield Contender(f"compiled, blocks of {block_size}", partial(_set_up, workload, block_size))


def _set_up(workload: Workload, block_size: int) -> Runnable:
    lengths, device = (workload.q.shape[2], workload.k.shape[2]), workload.device or "cpu"
    blocks = create_block_mask(mask_mod(workload), None, None, *lengths, device, block_size)
    attend = partial(_compile(flex_attention), score_mod=_score_mod(workload), block_mask=blocks)
    return through(attend, workload)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without `fullgraph`, a failure to compile would time the unfused form in silence.
    return torch.compile(function, fullgraph=True, dynamic=False)


def _score_mod(workload: Workload) -> Callable[..., Any] | None:
    options = workload.options
    if "softcap" in options:
        cap = options["softcap"]
        return lambda score, b, h, i, j: cap * torch.tanh(score * (1 / cap))
    if "alibi_slopes" in options:
        slopes = tensor(options["alibi_slopes"], workload.device)
        if options.get("causal"):
            return lambda score, b, h, i, j: score + slopes[h] * (j - i)
        return lambda score, b, h, i, j: score - slopes[h] * abs(i - j)
    return None


def mask_mod(workload: Workload) -> Callable[..., Any]:
    rules: list[Callable[..., Any]] = []
    left, right = workload.options.get("window", (None, None))
    if workload.options.get("causal"):
        rules.append(lambda b, h, i, j: j <= i)
    elif right is not None:
        rules.append(lambda b, h, i, j: j <= i + right)
    if left is not None:
        rules.append(lambda b, h, i, j: j >= i - left)
    if workload.document_ids is not None:
        ids = tensor(workload.document_ids, workload.device)
        rules.append(lambda b, h, i, j: ids[i] == ids[j])
    return rules[0] if len(rules) == 1 else and_masks(*rules)
