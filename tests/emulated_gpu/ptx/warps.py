"""Instructions by which the threads of a warp exchange values."""

import numpy as np

from emulated_gpu.ptx.parsing import words
from emulated_gpu.ptx.threads import PREDICATE, S32, U32, WARP, instruction

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("shfl")
def shuffle(threads, it):
    target, source, step, limits = it.operands[:4]
    lanes, step = threads.lanes.view(S32), threads.get(step, S32) % WARP
    if int(limits, 0) >> 8:
        raise NotImplementedError("a shuffle within parts of a warp")
    other = {"bfly": lanes ^ step, "idx": step, "up": lanes - step, "down": lanes + step}
    other = other[it.modifiers[1]]
    exists = (other >= 0) & (other < WARP)
    chosen = np.arange(threads.count) + (other - lanes) * exists
    for word, values in zip(
        words(target), (threads.get(source, U32)[chosen], exists), strict=False
    ):
        threads.set(word, values)


@instruction("redux")
def reduce(threads, it):
    values = threads.get(it.operands[1], it.dtype).reshape(-1, WARP)
    reduced = _REDUCTIONS[it.modifiers[1]].reduce(values, 1, dtype=it.dtype)
    threads.set(it.operands[0], reduced.repeat(WARP))


@instruction("vote")
def vote(threads, it):
    votes = threads.get(it.operands[1], PREDICATE).reshape(-1, WARP)
    ballots = np.packbits(votes, 1, bitorder="little").view(U32)[:, 0]
    outcome = {"any": votes.any(1), "all": votes.all(1), "ballot": ballots}[it.modifiers[1]]
    threads.set(it.operands[0], outcome.repeat(WARP))


@instruction("elect")
def elect(threads, it):
    leader, is_leader = it.operands[0]
    threads.set(leader, np.zeros(threads.count, U32))
    threads.set(is_leader, threads.lanes == 0)
