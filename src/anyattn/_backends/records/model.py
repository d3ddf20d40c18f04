"""A tuning record, and the calls that it is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from anyattn._backends.protocol import MOST_EXACT_QUERIES, Backend, Tiles, query_class
from anyattn._problem.model import Problem

# What a stored record must hold. Text is printed, so it may have no control characters.
_Text = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f\ud800-\udfff]*\Z")]
_Count = Annotated[int, Meta(gt=0, lt=2**62)]
_Figure = Annotated[float, Meta(ge=0, lt=1e9)]


@dataclass(frozen=True, kw_only=True)
class Likeness:
    """What the calls that share a record have in common.

    Tiles change a row's bits. So the batch, the number of keys and the masks have no part in this.
    """

    backend: _Text
    device: _Text
    dtypes: tuple[_Text, ...]
    """Of q, k and v."""
    head_size: _Count
    value_size: _Count
    group: _Count
    """Query heads for each key/value head."""
    most_queries: _Count
    """Of one sequence: exactly so many up to 16, and then more than half as many."""
    causal: bool
    training: bool

    def __str__(self) -> str:
        most = self.most_queries
        words = (
            "/".join(self.dtypes if len(set(self.dtypes)) > 1 else self.dtypes[:1]),
            "head size " + "/".join(map(str, dict.fromkeys((self.head_size, self.value_size)))),
            f"group {self.group}",
            f"queries {most // 2 + 1} to {most}"
            if most > MOST_EXACT_QUERIES
            else f"queries {most}",
            *(name for name in ("causal", "training") if getattr(self, name)),
        )
        return ", ".join(words)


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    """Tiles that beat the planner's on some problems, kept for all calls like them."""

    calls: Likeness
    tiles: Tiles
    problems: tuple[_Text, ...]
    fewest_heads: _Count
    """The least batch times heads among those problems."""
    speedup: _Figure
    """The default's time over that with these tiles."""
    noise: _Figure
    """Of that measurement, as a share of the time."""
    threads: _Count
    date: _Text
    release: _Text

    def __str__(self) -> str:
        return (
            f"{tiles_text(self.tiles)}: {self.speedup:.2f}x the default on "
            f"{', '.join(self.problems)}, tuned {self.date}"
        )


def tiles_text(tiles: Tiles) -> str:
    sizes = [f"{name} {size}" for name, size in vars(tiles).items() if size]
    return ", ".join(sizes) or "the default tiles"


def likeness_of(backend: Backend, problem: Problem, queries: int) -> Likeness:
    """For a sequence of `problem` that has this many queries."""
    return Likeness(
        backend=backend.name,
        device=backend.device_name(problem.q.device),
        dtypes=(problem.q.dtype.name, problem.k.dtype.name, problem.v.dtype.name),
        head_size=problem.head_size,
        value_size=problem.value_size,
        group=problem.group,
        most_queries=query_class(queries),
        # Decoders set the flag or not as they please, since it hides nothing from a last query.
        causal=problem.causal and queries > 1,
        training=problem.training,
    )
