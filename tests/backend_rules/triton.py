"""Runs tests written for NumPy arrays on the "triton" back end: on a GPU, or else interpreted."""

import os

import numpy as np
from gpu_runs import TEST_ALL, Rules, within_budget
from optional import require

import anyattn

_HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" or not _HAS_GPU
DEVICE = "cpu" if INTERPRETED else "cuda"

# The interpreter takes about 10 ms for a tile. ANYATTN_TEST_ALL=1 gives it more tiles.
TILES_OF_A_TEST = 200 if TEST_ALL else 60

NOT_INTERPRETABLE = {
    "test_huge_scores": "equal keys need not tie in NumPy's matmul, which the interpreter uses",
}


def to_tensor(array):
    """With the same strides, if PyTorch can express them."""
    torch = require("torch")
    if not isinstance(array, np.ndarray):
        return array.to(DEVICE) if isinstance(array, torch.Tensor) else array
    size = array.itemsize
    if not array.size or any(stride < 0 or stride % size for stride in array.strides):
        if INTERPRETED:
            return array
        array = array.copy()
    strides = [stride // size for stride in array.strides]
    span = array.size and 1 + sum((n - 1) * s for n, s in zip(array.shape, strides, strict=True))
    run = np.lib.stride_tricks.as_strided(array.view(f"u{size}"), (span,), (size,))
    data = torch.from_numpy(run.copy().view(f"i{size}")).to(DEVICE)
    return data.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides)


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    bits = tensor.view(getattr(require("torch"), f"int{8 * tensor.element_size()}"))
    return bits.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))


def _with_tensors(function):
    def call(*arguments, **options):
        moved = {name: to_tensor(value) for name, value in options.items()}
        result = function(*map(to_tensor, arguments), **moved)
        if isinstance(result, anyattn.Explanation):
            return result
        q = arguments[0] if arguments else options["q"]
        back = to_numpy if isinstance(q, np.ndarray) else lambda tensor: tensor.cpu()
        out, *others = map(back, result if isinstance(result, tuple) else (result,))
        if options.get("out") is not None:
            options["out"][...] = out
            out = options["out"]
        return (out, *others) if others else out

    return call


def _set_up(monkeypatch):
    require("torch")
    require("triton")
    from anyattn._backends.triton.execution import TritonPlan

    speed_up_interpreter(monkeypatch)
    if INTERPRETED:
        start = within_budget(TritonPlan._start, _tiles, TILES_OF_A_TEST, "tiles")
        monkeypatch.setattr(TritonPlan, "_start", start)


def _tiles(plan):
    _, spec, grid = plan.choice
    return grid.lanes * grid.blocks * (2 + plan.problem.listed_keys // spec.block_kv)


def speed_up_interpreter(monkeypatch):
    """It patches its language anew on each call of a function, which takes half of its time."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    from anyattn._backends.triton import execution

    patch, start, patched = interpreter._patch_lang, execution.start, {}

    def patch_once(function):
        is_tritons_own = function.__module__.startswith("triton")
        if is_tritons_own not in patched:
            patched[is_tritons_own] = patch(function)
        return patched[is_tritons_own]

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(execution, "start", lambda *launch: patched.clear() or start(*launch))


RULES = Rules(
    "triton",
    lacks="float64|head sizes above 256|misaligned arrays|gradients with a per-channel ._scale",
    not_promised={
        "test_16_bit_results_are_rounded_to_nearest": "matrix instructions take 16-bit weights",
    },
    needs_hardware=NOT_INTERPRETABLE if INTERPRETED else {},
    set_up=_set_up,
    adapt=_with_tensors,
)
on_device = RULES.route
