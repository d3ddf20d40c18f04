"""Shared by the property-based tests."""

import itertools
import os
import random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SEED = int(os.environ.get("ANYATTN_TEST_SEED", "0"))
"""Any other gives other mixes of options, for a wider search."""
SWITCH = (None, True)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def sizes(largest, *tiles):
    near_a_tile = st.sampled_from([tile + step for tile in tiles for step in (-1, 0, 1)])
    return st.integers(0, largest) | near_a_tile


def pairs_of(items):
    return set(map(frozenset, itertools.combinations(items, 2)))


def covering(factors, conflicts, around=None):
    """A few mixes of the factors' levels, which between them hold every pair but the `conflicts`.

    A level of None is an option left out, and counts in no pair. With `around`, only the pairs with
    that `(factor, level)` count. This is AETG's greedy method: start from a missing pair, and give
    each other factor the level that adds the most.
    """
    draw = random.Random(SEED)
    items = [(name, level) for name, levels in factors.items() for level in levels if level]
    banned = set(map(frozenset, conflicts))
    missing = {
        frozenset(pair): pair
        for pair in itertools.combinations(items, 2)
        if pair[0][0] != pair[1][0] and frozenset(pair) not in banned and around in (None, *pair)
    }

    def gain(item, mix):
        pairs = [frozenset((item, other)) for other in mix.items()]
        return banned.isdisjoint(pairs), sum(map(missing.__contains__, pairs)), draw.random()

    def completed(mix):
        for name in draw.sample(list(factors), len(factors)):
            if name not in mix:
                mix[name] = max(factors[name], key=lambda level: gain((name, level), mix))
        return mix

    mixes = []
    while missing:
        tried = [completed(dict(draw.choice(list(missing.values())))) for _ in range(8)]
        allowed = (mix for mix in tried if banned.isdisjoint(pairs_of(mix.items())))
        if best := max(
            allowed, key=lambda it: len(pairs_of(it.items()) & missing.keys()), default=0
        ):
            mixes.append(best)
            missing = {it: missing[it] for it in missing if not it <= best.items()}
    return mixes


def pairs_apart(calls):
    """The pairs of names that are in some of these sets, but never in the same one."""
    apart = pairs_of(set().union(*calls)).difference(*map(pairs_of, calls))
    return {" and ".join(sorted(pair)) for pair in apart}
