"""What a back end offers, and the records that it shares with users."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from anyattn._core.arrays import Array
from anyattn._core.checks import shown, whole_number
from anyattn._core.dtypes import FLOATING
from anyattn._core.errors import InputError
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments

MAX_BLOCK = 8192
MOST_EXACT_QUERIES = 16
"""Up to here each count of queries may have a kernel of its own."""

COMMON_OPTIONS = frozenset({
    "scale", "causal", "window", "mask", "bias", "mask_mod", "softcap", "alibi_slopes", "sinks",
    "q_scale", "k_scale", "v_scale", "q_offset", "q_lengths", "kv_lengths",
    "cu_seqlens_q", "cu_seqlens_k", "block_table", "return_lse",
})  # fmt: skip
"""Those that every back end implements."""


@dataclass(frozen=True)
class Tiles:
    """Query rows and keys in one block of work. A size left as None is the planner's choice."""

    block_q: int | None = None
    block_kv: int | None = None

    def __post_init__(self) -> None:
        for name in ("block_q", "block_kv"):
            size = getattr(self, name)
            if size is not None:
                object.__setattr__(self, name, whole_number(f"tiles.{name}", size, 1, MAX_BLOCK))


def checked_tiles(tiles: object) -> Tiles:
    if not isinstance(tiles, Tiles | None):
        raise InputError(f"tiles must be an anyattn.Tiles, got {shown(tiles)}")
    return tiles or Tiles()


class TunedTiles(NamedTuple):
    """A tuning record, for the sequences whose `query_class` is `most_queries`."""

    most_queries: int
    tiles: Tiles
    fewest_heads: int
    record: str


def query_class(queries: int) -> int:
    return queries if queries <= MOST_EXACT_QUERIES else 1 << (queries - 1).bit_length()


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How a call would run. `str()` gives it as text."""

    backend: str
    kernel: str
    target: str
    threads: int
    tiles: Tiles
    vector_widths: Mapping[str, int]
    """Elements moved by one access to each tensor."""
    skipped: float
    """The share of blocks that are hidden and never computed, from 0 to 1."""
    details: Mapping[str, str] = field(default_factory=dict)
    """Further choices, for reading only: they differ between kernels and releases."""
    record: str | None = None
    """The tuning record that the tiles come from, as text, or None if none is used."""

    def __str__(self) -> str:
        widths = ", ".join(f"{name} {width}" for name, width in self.vector_widths.items())
        rows = {
            "backend": self.backend,
            "kernel": self.kernel,
            "target": self.target,
            "threads": str(self.threads),
            "tiles": f"block_q {self.tiles.block_q}, block_kv {self.tiles.block_kv}",
            **({"tuning record": self.record} if self.record else {}),
            **self.details,
            "vector widths": widths,
            "blocks skipped": f"{self.skipped:.1%}",
        }
        return _aligned(rows)


@dataclass(frozen=True, kw_only=True)
class KernelReport:
    """One kernel as it is built for a target. A figure that the target does not tell is None."""

    backend: str
    target: str
    kernel: str
    plan: Mapping[str, str]
    registers: int | None = None
    spills: int | None = None
    """Registers or bytes, as `plan["spills in"]` says."""
    shared_bytes: int | None = None
    code: Mapping[str, str] = field(repr=False)
    """Its text in each language, from the source down to the assembly."""

    def __str__(self) -> str:
        figures = {
            "registers": self.registers,
            "spills": self.spills,
            "shared memory": None if self.shared_bytes is None else f"{self.shared_bytes} bytes",
        }
        rows = {
            "backend": self.backend,
            "target": self.target,
            "kernel": self.kernel,
            **{name: figure for name, figure in figures.items() if figure is not None},
            **self.plan,
            "listings": ", ".join(self.code),
        }
        return _aligned(rows)


def _aligned(rows: Mapping[str, object]) -> str:
    width = max(15, *map(len, rows))
    return "\n".join(f"{name:<{width}} {value}" for name, value in rows.items())


class Residuals(NamedTuple):
    """What a backward pass starts from. Each has the axes `(B, H, Sq, ...)` of the problem's q."""

    out: Array
    stats: Array
    grad_out: Array
    grad_lse: Array | None


class Gradients(NamedTuple):
    """Zeroed arrays in the type of the sums, with the problem's axes, to add gradients to.

    On a GPU, those of q, k and v have their inputs' types.

    Those of the mask and the bias may be broadcast, but one with a single sum for all keys is never
    broadcast along other axes. That of the sinks has one number for each query row. That of the
    slopes is `(B, H)`, and is broadcast only on a GPU. Those of the tables are contiguous.
    """

    q: Array
    k: Array
    v: Array
    mask: Array | None = None
    bias: Array | None = None
    sinks: Array | None = None
    alibi_slopes: Array | None = None
    tables: tuple[Array | None, ...] = ()
    """One for each table of `score_mod`, in its shape and on q's device, if any is wanted."""

    @property
    def learned(self) -> dict[tuple[str, int], Array]:
        """Those of the slopes and the tables, by the role of their expression and their slot."""
        found = {("score_mod", slot): it for slot, it in enumerate(self.tables)}
        return {at: it for at, it in (found | {("adjustment", 0): self.alibi_slopes}).items() if it}


class Tangents(NamedTuple):
    """Of forward mode, with the problem's axes. Those of the results are contiguous, to be filled.

    Rows past `q_lengths` are left as they are.
    """

    q: Array | None
    k: Array | None
    v: Array | None
    out: Array
    lse: Array


Growth = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The number of keys, and the strides of k and of v in elements, as `(B, H, S, D)`."""
Replay = Callable[[Sequence[Any], Sequence[int], Growth], Any]
"""Takes a call's tensors and the addresses of those and of its functions' tables. It gives the
results, or None if it cannot run now."""


class Plan(Protocol):
    """A back end's way to compute one problem, reusable from many threads at once.

    It may also have `record(inputs, names, grows) -> Replay | None`, where `names` are those of the
    arguments that are tensors. Only if it `grows` does the replay read its `Growth`.
    """

    def run(
        self, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        """A training problem gets `stats`: two numbers for each row, for this plan's own use."""

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None: ...

    def explain(self, inputs: Arguments) -> Explanation: ...


class ForwardModePlan(Plan, Protocol):
    def jvp(
        self, inputs: Arguments, out: Array, lse: Array, stats: Array, tangents: Tangents
    ) -> bool:
        """`run` and the results' tangents in one pass. Says if `backward` can use the stats."""


class StagedPlan(Protocol):
    """A way to time one problem on a device that the public calls do not reach."""

    def load(
        self, inputs: Arguments, threads: int
    ) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        """Moves the inputs there. Gives a call that waits for its result, and a reader of that."""

    def explain(self, inputs: Arguments) -> Explanation: ...


def why_not_on_host(device: str) -> str | None:
    return None if device == "cpu" else f"arrays on device {device}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """What a back end can do, and where. The defaults are those of one that runs on the host."""

    name: str
    options: frozenset[str]
    """Those that it implements. Any other is refused, so that none is ever ignored."""
    beyond_limits: Callable[[Problem], str | None]
    """The dtype, size or pass of a problem that no machine and no installation would allow."""
    plan: Callable[[Problem, Tiles], Plan]
    inspect: Callable[[Problem, Tiles, str | None], KernelReport]
    """For a target that need not be present. Of a training problem, the backward kernel."""
    plan_by_sequence: Callable[[Problem, tuple[TunedTiles, ...]], Plan] | None = None
    """Present if each sequence of a batch can follow a tuning record of its own."""
    for_target: Callable[[str], Backend] | None = None
    """Present if its exports can be timed. It gives a back end that has `stage`."""
    stage: Callable[[Problem, Tiles], StagedPlan] | None = None
    """If present, the benchmark and the tuner use it in place of `plan`."""

    default_for: tuple[str, ...] = ()
    """The kinds of device, such as "cuda", whose arrays choose it."""
    computes_on_host: bool = True
    keeps_unchecked: bool = False
    """Whether `validate=False` leaves lengths, offsets and page numbers on the device, unread."""
    has_tiles: bool = True
    has_jvp: bool = False
    """Whether its plan for a training problem is a `ForwardModePlan`."""

    why_not_here: Callable[[str], str | None] = why_not_on_host
    """Why this installation cannot run it on arrays of that device, if it cannot."""
    array_device: Callable[[], str] = lambda: "cpu"
    """The device whose arrays it reads in place."""
    device_name: Callable[[str], str] = lambda device: str(host_target())
    """What computes on arrays of that device. Tuning records are filed under it."""
    status: Callable[[], str] = lambda: "usable"
    """For `anyattn info`. It imports none of the back end's packages, which takes seconds."""

    def lacks(self, problem: Problem) -> str | None:
        """The part of `why_unsupported` that is the same on every machine and installation."""
        absent = (name for name in problem.uses if name not in self.options)
        return self.beyond_limits(problem) or next(absent, None)

    def why_unsupported(self, problem: Problem) -> str | None:
        """The feature of `problem` that this back end lacks, or None if it can run it."""
        return self.lacks(problem) or self.why_not_here(problem.q.device)


def why_not_differentiable(problem: Problem) -> str | None:
    if not problem.training:
        return None
    if problem.is_paged:
        return "gradients through pages"
    if problem.is_indexed:
        return "gradients with kv_indices"
    for name, form in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if form.dtype not in FLOATING:
            return f"gradients with quantised storage ({name} is {form.dtype})"
    return None
