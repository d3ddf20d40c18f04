"""Exports a list of problems as IREE modules, and goes on past those that fail."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from anyattn._core.checks import flag
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem.cases import Case, problem_name
from anyattn.workbench._bench.choosing import Choice, gather
from anyattn.workbench._bench.files.results import describing
from anyattn.workbench._checks import Path
from anyattn.workbench._export.mlir import MlirExport, Settings


@dataclass(frozen=True, kw_only=True)
class MlirBatch:
    """What `export_mlir_batch` did with each problem, by the start of its files' names."""

    written: Mapping[str, MlirExport]
    failed: Mapping[str, str]
    """With the cause."""
    skipped: Mapping[str, str]
    """By case: those with an option that no module has, such as a window."""
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.failed


def export_mlir_batch(
    problems: str | Iterable[str],
    directory: Path,
    *,
    problems_file: Path | None = None,
    columns: Mapping[str, object] | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    suite: str | None = None,
    groups: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    verbose: bool = False,
    **options: Any,
) -> MlirBatch:
    """Exports each problem, chosen as for `bench`. The `options` are those of `export_mlir`."""
    if not (problems or problems_file or suite):
        raise InputError("give a PROBLEM, --problems or --suite")
    chosen, notes = gather(
        Choice(
            problems, problems_file, causal, heads, kv_heads, dtypes, suite, groups, cases, columns
        )
    )
    if not chosen.cases:
        raise InputError(". ".join(["there is no problem to export in these groups", *notes]))
    settings = Settings(directory, **options)
    written, failed, skipped = dict[str, MlirExport](), dict[str, str](), dict[str, str]()

    def say(text: str) -> None:
        if verbose:
            print(text, flush=True)

    for note in notes if flag("verbose", verbose) else ():
        say(note)
    for case in chosen.cases:
        name = _name_of(case)
        if lacking := describing(replace(case, score_deviation=1.0)).options:
            skipped[case.name] = f"a module cannot have {lacking}"
            say(f"{case.name}: skipped: {skipped[case.name]}")
        elif name not in written and name not in failed:
            try:
                written[name] = settings.export(case, name)
                say(f"wrote {written[name].vmfb or written[name].mlir}")
            except (InputError, UnsupportedError) as error:
                failed[name] = str(error)
                say(f"{name}: failed: {error}")
    say(f"written: {len(written)}, failed: {len(failed)}, skipped: {len(skipped)}")
    return MlirBatch(written=written, failed=failed, skipped=skipped, notes=tuple(notes))


def _name_of(case: Case) -> str:
    """Two problems of one list may differ only in these."""
    parts = {
        f"_h{case.heads}": case.batch > 1,
        f"_kv{case.kv_heads}": case.kv_heads != case.heads,
        "_causal": case.causal,
    }
    return problem_name(case) + "".join(part for part, applies in parts.items() if applies)
