"""Shared by the property-based tests."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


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
