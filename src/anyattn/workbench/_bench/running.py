"""`bench`, the function behind `anyattn bench`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec

import anyattn
from anyattn._backends.dispatch import backend_name
from anyattn._core.checks import flag, shown
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable
from anyattn._jit.runtime.threads import MAX_THREADS
from anyattn.workbench._bench.budget import default_gigabytes
from anyattn.workbench._bench.choosing import Choice, choose
from anyattn.workbench._bench.files.results import Result
from anyattn.workbench._bench.files.sheets import Path, path_text
from anyattn.workbench._bench.results import Pace
from anyattn.workbench._bench.session import Session
from anyattn.workbench._bench.suites import Suite
from anyattn.workbench._bench.values import count, positive

DEFAULT_SECONDS = 30.0

_LONGEST_TAG = 200


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """What `bench` measured. `str()` gives the command's report."""

    results: tuple[Result, ...]
    ok: bool
    """Whether none of anyattn's own results was wrong or failed. Skipped ones do not count."""
    report: str = field(repr=False)

    def __str__(self) -> str:
        return self.report


def bench(
    problems: str | Iterable[str] = (),
    *,
    problems_file: Path | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    suite: str | None = None,
    groups: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    backend: str | None = None,
    peers: bool = False,
    rounds: int | None = None,
    threads: int | None = None,
    max_seconds: float | None = None,
    max_gigabytes: float | None = None,
    csv: Path | None = None,
    tag: str = "",
    verbose: bool = False,
) -> Benchmark:
    """Checks and times attention on each problem; with none given, on the "models" suite.

    Args:
        problems: Names such as "attention_20x4096x64x64x4096xf16".
        problems_file: A CSV file of further problems.
        causal, heads, kv_heads: Options of each of those problems.
        suite: A named set of cases, of which `groups` and `cases` choose a part.
        dtypes: Runs every problem in each of these instead of its own.
        peers: Also times the other libraries that are installed.
        rounds: Turns for each contender; the default is the suite's.
        max_seconds, max_gigabytes: A problem that would need more is skipped. The defaults are
            30 seconds and half of the memory.
        csv: A file that is replaced, whole, after each problem.
        tag: The file's `tag` column; the default is each problem's group.
        verbose: Prints progress and the report, as the command does.
    """
    choice = Choice.checked(
        problems=problems, problems_file=problems_file, causal=causal, heads=heads,
        kv_heads=kv_heads, dtypes=dtypes, suite=suite, groups=groups, cases=cases,
    )  # fmt: skip
    rounds, threads = count("rounds", rounds), count("threads", threads, MAX_THREADS)
    seconds, gigabytes = (
        positive("max_seconds", max_seconds),
        positive("max_gigabytes", max_gigabytes),
    )
    if not isinstance(tag, str) or not tag.isprintable() or len(tag) > _LONGEST_TAG:
        raise InputError(
            f"the tag must be one line of at most {_LONGEST_TAG} characters, got {shown(tag)}"
        )
    if csv is not None:
        csv = path_text("csv", csv)
        check_writable(csv, choice.problems_file)
    if suite == "gpu":
        if any((*choice[:6], backend not in (None, "triton"), threads, seconds, gigabytes, tag)):
            raise InputError(
                "the gpu suite takes only --group, --case, --rounds, --peers and --csv"
            )
        return Benchmark(results=(), ok=_run_on_gpu(choice, rounds, csv), report="")
    backend = backend_name(backend)
    chosen, notes = choose(choice, backend)
    if csv and not chosen.cases:
        raise InputError(". ".join(["--csv takes rows, and these groups give none", *notes]))
    # Settled first, since loading PyTorch could lower it.
    threads = threads or anyattn.get_num_threads()
    session = Session(
        backend=backend, gigabytes=gigabytes or default_gigabytes(), csv=csv, tag=tag.strip(),
        pace=Pace(threads, rounds or chosen.rounds, chosen.turn_share, seconds or DEFAULT_SECONDS),
        verbose=flag("verbose", verbose),
    )  # fmt: skip
    with threads_restored():
        session.run(chosen, notes, flag("peers", peers))
    return Benchmark(results=tuple(session.rows), ok=session.sound, report="\n".join(session.lines))


def _run_on_gpu(choice: Choice, rounds: int | None, csv: str | None) -> bool:
    if not find_spec("torch"):
        raise InputError("the gpu suite needs PyTorch: pip install 'anyattn[triton]'")
    from anyattn.workbench._bench.gpu.running import run

    return run(choice.groups, choice.cases, rounds or Suite(()).rounds, csv=csv)


@contextmanager
def threads_restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    ours, theirs = anyattn.get_num_threads(), torch and torch.get_num_threads()
    try:
        yield
    finally:
        if torch:
            torch.set_num_threads(theirs)
        anyattn.set_num_threads(None)
        if anyattn.get_num_threads() != ours:
            anyattn.set_num_threads(ours)
