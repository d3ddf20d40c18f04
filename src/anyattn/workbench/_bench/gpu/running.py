"""Checks every contender against float64, then times them in turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable
from anyattn.workbench._bench.gpu import figures
from anyattn.workbench._bench.gpu.cases import CASES, GpuCase
from anyattn.workbench._bench.gpu.contenders import Attend, contenders, exact

_CALLS_IN_A_TURN = 10
_ROUNDINGS_ALLOWED = 4

Step = Callable[[], Any]


def run(groups: Sequence[str], names: Sequence[str], rounds: int, csv: str | None = None) -> bool:
    """Prints a row for each case, and returns whether all of our own results were right."""
    cases = [
        case
        for case in CASES
        if (not groups or case.group in groups) and (not names or case.name in names)
    ]
    if not cases:
        known = ", ".join(dict.fromkeys(case.group for case in CASES))
        raise InputError(f"no case of the gpu suite matches; its groups are {known}")
    if csv is not None:
        check_writable(csv)
    if not torch.cuda.is_available():
        raise InputError("the gpu suite needs a GPU that PyTorch can use, and there is none")
    machine = figures.Machine(
        torch.cuda.get_device_name(), torch.__version__, version("triton"), _bandwidth(rounds)
    )
    print(f"{machine.gpu}, PyTorch {machine.pytorch}, Triton {machine.triton}, rounds: {rounds}")
    print(f"A plain read of 1 GiB reaches {machine.read_gb_s:.0f} GB/s.")
    print("Cases are batch x heads x key heads x queries x keys x head size. Times are medians.")
    outcomes = []
    for case in cases:
        outcomes.append(figures.Outcome(case, *_measure(case, rounds)))
        print(outcomes[-1], flush=True)
    if csv is not None:
        figures.write_csv(csv, machine, outcomes)
    return all("anyattn" in outcome.times for outcome in outcomes)


def _measure(case: GpuCase, rounds: int) -> tuple[dict[str, float], dict[str, str]]:
    q_shape = (case.batch, case.heads, case.queries, case.head_size)
    k_shape = (case.batch, case.kv_heads, case.keys, case.head_size)
    tensors = [
        torch.randn(shape, device="cuda", dtype=getattr(torch, case.dtype))
        for shape in (q_shape, k_shape, k_shape, q_shape)
    ]
    expected = _step(case, partial(exact, case), [_sample(case, x).double() for x in tensors])()
    steps, faults = {}, {}
    for name, attend in contenders(case).items():
        step = _step(case, attend, tensors)
        try:
            results = step()
        except RuntimeError as error:
            if name == "anyattn":
                raise
            faults[name] = str(error).splitlines()[0][:60]
            continue
        pairs = zip(results, expected, strict=True)
        if all(_is_close(_sample(case, actual), wanted) for actual, wanted in pairs):
            # A decode step is shorter than its launch, so a server would replay it from a graph.
            steps[name] = _replayed(step) if case.group == "decode" else _repeated(step)
        else:
            faults[name] = "wrong result"
    return _race(steps, rounds), faults


def _sample(case: GpuCase, tensor: Tensor) -> Tensor:
    """The last key head of the last batch entry, or its group of query heads."""
    return tensor.detach()[-1:, -(tensor.shape[1] // case.kv_heads) :]


def _step(case: GpuCase, attend: Attend, tensors: Sequence[Tensor]) -> Step:
    *inputs, grad_out = tensors
    if case.group != "train":
        return lambda: [attend(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step() -> list[Tensor]:
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]

    return step


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    rounding = torch.dist(expected.to(actual.dtype).double(), expected)
    return bool(torch.dist(actual.double(), expected) <= _ROUNDINGS_ALLOWED * rounding)


def _repeated(step: Step) -> Step:
    def turn() -> None:
        for _ in range(_CALLS_IN_A_TURN):
            step()

    return turn


def _replayed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _repeated(step)()
    return graph.replay


def _race(turns: dict[str, Step], rounds: int) -> dict[str, float]:
    """Milliseconds for one call. Each timed turn follows an untimed one, so the queue is full."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    event: Any = torch.cuda.Event
    for _ in range(rounds):
        for name, turn in turns.items():
            start, end = event(enable_timing=True), event(enable_timing=True)
            turn()
            start.record()
            turn()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / _CALLS_IN_A_TURN)
    return {name: statistics.median(each) for name, each in times.items()}


def _bandwidth(rounds: int) -> float:
    data = torch.randn(1 << 28, device="cuda")
    return data.nbytes / _race({"read": _repeated(data.sum)}, rounds)["read"] / 1e6
