"""Writes a problem as an IREE module, and compiles it for a target."""

from __future__ import annotations

import os
import shlex
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from anyattn._backends.dispatch import recorded_tiles
from anyattn._backends.iree import building
from anyattn._backends.iree.compiler import TIME_LIMIT, CompileError
from anyattn._backends.iree.on_device import modules_for
from anyattn._backends.iree.signature import LAYOUTS, Signature
from anyattn._backends.iree.targets import Target, find_target
from anyattn._backends.iree.tuning import TuningSpec
from anyattn._backends.protocol import KernelReport
from anyattn._core.checks import finite_number, flag, shown
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable_folder, whole_files
from anyattn._problem.cases import Case, parse_problem, problem_name
from anyattn.workbench._checks import check_choice, path_text
from anyattn.workbench._requests import check_mask, fixed_scale

_DEFAULTS = TuningSpec()
_PRODUCTS = (".vmfb", ".rocmasm", ".ptx", ".s", ".error.txt", ".error.mlir", ".warnings.txt")
"""Those of an earlier compilation would be taken for the new source's."""


@dataclass(frozen=True, kw_only=True)
class MlirExport:
    """What `export_mlir` wrote and chose."""

    mlir: Path
    vmfb: Path | None
    files: tuple[Path, ...]
    """All of them: also the assembly, and the compiler's warnings if it gave any."""
    tuning: TuningSpec | None
    """The spec with its defaults filled in, or None where IREE chooses."""
    report: KernelReport | None
    """Registers, shared memory and spills, as far as the compiled target tells them."""


def export_mlir(
    problem: str,
    directory: str | os.PathLike[str],
    *,
    target: str | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    layout: str = LAYOUTS[0],
    mask: str | None = None,
    mask_axes: str | None = None,
    scale: float | None = None,
    runtime_scale: bool = False,
    qkv_scales: bool = False,
    dynamic: bool = False,
    tuning: TuningSpec | None = _DEFAULTS,
    compile: bool = True,
    timeout: float = TIME_LIMIT,
) -> MlirExport:
    """Writes a module with IREE's attention op, and with a `target` tunes and compiles it.

    Its `main` takes q, k and v as `(B, H, S, D)`, or as `(B * H, S, D)` with `layout="bmk"`. A
    `mask`, "bool" or "additive", comes next, with the axes "qk", "bqk" or "bhqk"; then the scale
    under `runtime_scale`; then those of q, k and v under `qkv_scales`. `dynamic` leaves the batch
    and the heads open. `tuning=None` leaves the lowering to IREE, and an empty spec follows the
    target's tuning records. The compiler is ended after `timeout` seconds.
    """
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=causal)
    settings = Settings(
        directory, target=target, layout=layout, mask=mask, mask_axes=mask_axes, scale=scale,
        runtime_scale=runtime_scale, qkv_scales=qkv_scales, dynamic=dynamic, tuning=tuning,
        compile=compile, timeout=timeout,
    )  # fmt: skip
    return settings.export(case, problem_name(case))


@dataclass(frozen=True)
class Settings:
    """The arguments of `export_mlir` that many problems can share, checked once."""

    directory: str | os.PathLike[str]
    _: KW_ONLY
    target: str | None = None
    layout: str = LAYOUTS[0]
    mask: str | None = None
    mask_axes: str | None = None
    scale: float | None = None
    runtime_scale: bool = False
    qkv_scales: bool = False
    dynamic: bool = False
    tuning: TuningSpec | None = _DEFAULTS
    compile: bool = True
    timeout: float = TIME_LIMIT

    def __post_init__(self) -> None:
        check_mask(self.mask, self.mask_axes)
        check_choice("layout", self.layout, LAYOUTS)
        for name in ("runtime_scale", "qkv_scales", "dynamic", "compile"):
            flag(name, getattr(self, name))
        if self.runtime_scale and self.scale is not None:
            raise InputError("give a fixed scale or a run-time scale, not both")
        fixed_scale(self.scale, 1)
        if not isinstance(self.tuning, TuningSpec | None):
            raise InputError(f"tuning must be a TuningSpec or None, got {shown(self.tuning)}")
        if self.target is None and self.tuning and self.tuning.given():
            raise InputError("a tuning spec needs a target")
        if finite_number("timeout", self.timeout) <= 0:
            raise InputError(f"timeout must be above 0 seconds, got {shown(self.timeout)}")
        check_writable_folder(path_text("directory", self.directory))
        if self.target is not None:
            find_target(self.target)

    def export(self, case: Case, name: str) -> MlirExport:
        signature = Signature(
            batch=case.batch, heads=case.heads, kv_heads=case.kv_heads, queries=case.queries,
            keys=case.keys, head_size=case.head_size, value_size=case.value_size, dtype=case.dtype,
            scale=None if self.runtime_scale else fixed_scale(self.scale, case.head_size),
            causal=case.causal, mask=self.mask, mask_axes=self.mask_axes or "qk",
            qkv_scales=self.qkv_scales, dynamic=self.dynamic, layout=self.layout,
        )  # fmt: skip
        found = None if self.target is None else find_target(self.target)
        directory, stem, tuning = self.directory, name, self.tuning
        if found and tuning == _DEFAULTS:
            tuning = TuningSpec(**vars(recorded_tiles(modules_for(found), case.problem())))
        module = building.draft(signature, found, tuning)
        if found:
            stem += f"_{found.name}"
            command = ["iree-compile", f"{stem}.mlir", "-o", f"{stem}.vmfb", *module.flags(found)]
            module = module._replace(source=f"// {shlex.join(command)}\n\n{module.source}")
        contents, report = {".mlir": module.source.encode()}, None
        if self.compile and found:
            compiled, report = _compile(module, found, float(self.timeout), Path(directory, stem))
            contents |= compiled
        outdated = [stem + suffix for suffix in _PRODUCTS] if found else []
        whole_files(directory, {stem + suffix: data for suffix, data in contents.items()}, outdated)
        paths = {suffix: Path(directory, stem + suffix) for suffix in contents}
        return MlirExport(
            mlir=paths[".mlir"],
            vmfb=paths.get(".vmfb"),
            files=tuple(paths.values()),
            tuning=module.lowering.spec if module.lowering else None,
            report=report,
        )


def _compile(
    module: building.Draft, target: Target, timeout: float, stem: Path
) -> tuple[dict[str, bytes], KernelReport]:
    """A failure is kept under names of its own, so that an earlier export stays whole."""
    try:
        compiled, report = building.build(module, target, timeout)
    except CompileError as error:
        texts = {".error.txt": error.diagnostics, ".error.mlir": error.source}
        whole_files(stem.parent, {stem.name + end: text.encode() for end, text in texts.items()})
        raise error.kept_in(f"{stem}.error.txt") from None
    texts = compiled.listings | ({".warnings.txt": compiled.warnings} if compiled.warnings else {})
    return {".vmfb": compiled.output} | {end: text.encode() for end, text in texts.items()}, report
