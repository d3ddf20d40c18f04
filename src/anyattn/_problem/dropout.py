"""Dropout's pattern: a hash of `(seed, b, h, i, j)`, so it needs no state and no order.

Each row gets a 64-bit key from SplitMix64's mixing function. Each score then takes two rounds of
multiply and xorshift on 32 bits, with one half of the key entering each round. Every back end
computes exactly this, and changing it would change users' seeded results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._problem.options import Arguments

_GOLDEN_64, _GOLDEN_32 = 0x9E3779B97F4A7C15, 0x9E3779B9


class BlockSeed(NamedTuple):
    """A parsed seed, for a call that is one block of a longer one and shares its pattern."""

    seed: int
    first_row: int
    first_key: int


class Dropout(NamedTuple):
    probability: float
    seed: int
    """From 0 to 2**64 - 1."""
    first_row: int = 0
    first_key: int = 0

    @property
    def threshold(self) -> int:
        """A score is kept if its hash, read as a signed 32-bit number, is at least this."""
        return min(round(self.probability * 2**32), 2**32 - 1) - 2**31

    @property
    def signed_seed(self) -> int:
        """The same bits, for an int64."""
        return (self.seed + 2**63) % 2**64 - 2**63

    @property
    def key_shift(self) -> int:
        """Added to the low half of a row's key, it makes the keys count from `first_key`."""
        return self.first_key * _GOLDEN_32 % 2**32

    @property
    def gain(self) -> float:
        return 1 / (1 - self.probability) if self.probability < 1 else 0.0


def dropout_of(inputs: Arguments) -> Dropout | None:
    if not inputs.dropout_p:
        return None
    seed = inputs.seed
    return Dropout(inputs.dropout_p, *(seed if type(seed) is BlockSeed else (seed,)))


def row_key(seed: Any, b: Any, h: Any, i: Any, word: Callable[[int], Any] = int) -> Any:
    """For 64-bit words of any kind that wrap around and shift in zeros."""
    key = _mix(seed + word(_GOLDEN_64), word)
    for counter in (b, h, i):
        key = _mix(key + (counter + word(1)) * word(_GOLDEN_64), word)
    return key


def score_hash(low: Any, high: Any, j: Any, word: Callable[[int], Any] = int) -> Any:
    """For 32-bit words: the halves of the row's key, and the number of the attention key."""
    bits = low + j * word(_GOLDEN_32)
    bits = ((bits ^ (bits >> word(16))) * word(0x21F0AAAD)) ^ high
    return (bits ^ (bits >> word(15))) * word(0x735A2D97)


def _mix(bits: Any, word: Callable[[int], Any]) -> Any:
    bits = (bits ^ (bits >> word(30))) * word(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
    return bits ^ (bits >> word(31))


def kept(dropout: Dropout, b: int, h: int, i: NDArray[Any], j: NDArray[Any]) -> NDArray[np.bool_]:
    """The pattern for arrays of rows and keys that broadcast together."""
    with np.errstate(over="ignore"):
        word, i, j = np.uint64, i + dropout.first_row, j + dropout.first_key
        key = row_key(word(dropout.seed), word(b), word(h), i.astype(word), word)
        low, high = key.astype(np.uint32), (key >> word(32)).astype(np.uint32)
        hashes = score_hash(low, high, j.astype(np.uint32), word=np.uint32)
    keeps: NDArray[np.bool_] = hashes.view(np.int32) >= dropout.threshold
    return keeps
