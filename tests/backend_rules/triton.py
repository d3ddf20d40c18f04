"""Runs tests written for NumPy arrays on the "triton" back end: on a GPU, or else emulated."""

import math
import os
from contextlib import nullcontext

import chosen_cases
import emulated_gpu
import numpy as np
from gpu_runs import TEST_ALL, Rules, within_budget
from optional import require, require_program

import anyattn

# NVIDIA's driver, AMD's, and NVIDIA's under Windows' Linux.
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/usr/lib/wsl/lib/libcuda.so.1")
EMULATED = not any(map(os.path.exists, _DRIVERS))
ARCHITECTURES = list(emulated_gpu.DEVICES) if EMULATED else ["this GPU"]

# The emulator takes about a second for a million scores.
SCORES_OF_A_TEST = 20_000_000 if TEST_ALL else 1_000_000
# Float32 products are unrolled, so with the planner's tiles they compile many times more slowly.
QUICK_TILES = anyattn.Tiles(16, 16)


def using_gpu(architecture="sm_90"):
    """Within it, `"cuda"` is a GPU."""
    require("torch")
    require("triton")
    if not EMULATED:
        return nullcontext()
    require_program("cc")
    return emulated_gpu.installed(architecture)


def to_tensor(array):
    """With the same strides, if PyTorch can express them."""
    torch = require("torch")
    if not isinstance(array, np.ndarray):
        return array.cuda() if isinstance(array, torch.Tensor) else array
    size = array.itemsize
    if not array.size or any(stride < 0 or stride % size for stride in array.strides):
        array = array.copy()
    strides = [stride // size for stride in array.strides]
    span = array.size and 1 + sum((n - 1) * s for n, s in zip(array.shape, strides, strict=True))
    run = np.lib.stride_tricks.as_strided(array.view(f"u{size}"), (span,), (size,))
    data = torch.from_numpy(run.copy().view(f"i{size}")).cuda()
    return data.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides)


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    bits = tensor.view(getattr(require("torch"), f"int{8 * tensor.element_size()}"))
    return bits.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))


def _with_tensors(function):
    def call(*arguments, **options):
        moved = {name: to_tensor(value) for name, value in options.items()}
        q = arguments[0] if arguments else options["q"]
        is_narrow = getattr(q, "itemsize", 2) == 2 or options.get("out_dtype") == "float16"
        compiles = function.__name__ != "explain"
        if EMULATED and compiles and not is_narrow and moved.get("tiles") is None:
            moved["tiles"] = QUICK_TILES
        result = function(*map(to_tensor, arguments), **moved)
        if isinstance(result, anyattn.Explanation):
            return result
        back = to_numpy if isinstance(q, np.ndarray) else lambda tensor: tensor.cpu()
        out, *others = map(back, result if isinstance(result, tuple) else (result,))
        if options.get("out") is not None:
            options["out"][...] = out
            out = options["out"]
        return (out, *others) if others else out

    return call


def _context(item):
    is_older = any(case in item.name for case in chosen_cases.ON_SM_80)
    return using_gpu("sm_80" if is_older else "sm_90")


def _set_up(monkeypatch):
    require("torch")
    if EMULATED:
        spend = within_budget(_scores, _scores, SCORES_OF_A_TEST, "scores")
        monkeypatch.setattr(anyattn, "attention", _spending(spend, anyattn.attention))


def _spending(spend, function):
    def call(*arguments, **options):
        if options.get("backend") == "triton":
            spend(dict(zip("qkv", arguments, strict=False)) | options)
        return function(*arguments, **options)

    return call


def _scores(call):
    """With the rows that fill up the smallest block."""
    q, k = (np.shape(call[name]) for name in "qk")
    keys = k[-3] if call.get("layout") == "bshd" and len(k) > 2 else k[-2]
    return max(math.prod(q[:-1]), 16) * keys


RULES = Rules(
    "triton",
    lacks="float64|(values with |gradients with )?head sizes above ...|misaligned arrays"
    "|gradients with a per-channel ._scale",
    not_promised={
        "test_16_bit_results_are_rounded_to_nearest": "matrix instructions take 16-bit weights",
    },
    runs_every_test=not EMULATED,
    cases=chosen_cases.ON_THE_EMULATED_GPU if EMULATED else chosen_cases.EVERYWHERE,
    context=_context,
    set_up=_set_up,
    adapt=_with_tensors,
)
on_device = RULES.route
