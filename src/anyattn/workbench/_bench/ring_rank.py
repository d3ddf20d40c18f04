"""One rank of the ring measurement: `RANK TOKENS ROUNDS`, in a folder that the ranks share."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import anyattn
from anyattn._problem.cases import Case
from anyattn.distributed import gather, ring_attention, shard
from anyattn.workbench._bench.oracle import error_bound, exact_result, relative_error
from anyattn.workbench._bench.processes import RANKS
from anyattn.workbench._bench.tensors import as_array, step_of, tensor
from anyattn.workbench._bench.timing import time_once
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._bench.workload import Workload

_HEADS, _HEAD_SIZE = 2, 64
_ORDER = "zigzag"


def measure(tokens: int, rounds: int) -> dict[str, Any]:
    """Each pass's times, alone and as a ring; or the fault. Only rank 0's answer counts."""
    sizes = (1, _HEADS, _HEADS, tokens, tokens, _HEAD_SIZE, _HEAD_SIZE)
    workload = make_workload(Case("ring", "ring", *sizes, causal=True, training=True))
    assert workload.grad_out is not None
    whole = [tensor(it) for it in (workload.q, workload.k, workload.v, workload.grad_out)]
    shards = [shard(it, 2, order=_ORDER) for it in whole]
    alone = partial(anyattn.attention, **workload.options)
    ring = partial(ring_attention, **workload.options, order=_ORDER)
    passes: dict[str, tuple[Callable[[], object], ...]] = {
        "forward": (partial(alone, *whole[:3]), partial(ring, *shards[:3])),
        "forward and backward": (step_of(alone, *whole), step_of(ring, *shards)),
    }
    fault = _fault(workload, step_of(alone, *whole), step_of(ring, *shards))
    if _highest(bool(fault)):
        return {"fault": fault}
    if dist.get_rank() == 0:  # Without gradients it may be another kernel, not yet compiled.
        alone(*whole[:3])
    times: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in passes}
    for _ in range(rounds):
        for name, (one_rank, all_ranks) in passes.items():
            times[name][0].append(_slowest(one_rank if dist.get_rank() == 0 else lambda: None))
            times[name][1].append(_slowest(all_ranks))
    return times


def _fault(workload: Workload, alone: Callable[[], Any], ring: Callable[[], Any]) -> str | None:
    joined = [gather(tensor.detach(), 2, order=_ORDER) for tensor in ring()]
    if dist.get_rank():
        return None
    # The reference back end is too slow at this length.
    exact = exact_result(workload, None)
    allowed = error_bound(workload.q.dtype, exact)
    for name, result in (("the ring", joined), ("one rank", alone())):
        error = relative_error(as_array(result), exact)
        if error > allowed:
            return f"{name} is wrong: error {error:.1e} against float64, allowed {allowed:.1e}"
    return None


def _slowest(call: Callable[[], object]) -> float:
    dist.barrier()
    return _highest(time_once(call))


def _highest(number: float) -> float:
    highest = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return float(highest)


def main(rank: int, tokens: int, rounds: int) -> None:
    torch.set_num_threads(1)
    anyattn.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{Path.cwd() / 'store'}", rank=rank, world_size=RANKS)
    result = measure(tokens, rounds)
    dist.destroy_process_group()
    if rank == 0:
        Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
