"""The tuning spec: its defaults for a problem and a target, and the attributes that carry it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from anyattn._backends.iree.targets import Intrinsic, Target
from anyattn._backends.sizes import ceil_div, power_of_two, round_up
from anyattn._core.checks import flag, shown, whole_number
from anyattn._core.errors import InputError, UnsupportedError

_LIMITS = {
    "block_q": 1024, "block_v": 1024, "block_kv": 1024,
    "warps_m": 32, "warps_n": 32, "waves_per_eu": 16,
}  # fmt: skip
_TILES = ("block_q", "block_v", "block_kv")
_MAX_THREADS = 1024
_ENOUGH_WORKGROUPS = 256
_CPU_ROWS = 4
"""Query rows whose sums stay in registers together."""
SPARE_KEYS = 16
"""Unused columns after a transposed K's rows, which would otherwise share a few cache sets."""


@dataclass(frozen=True, kw_only=True)
class TuningSpec:
    """How IREE lowers the attention op. A field left as None is chosen for the problem and target.

    A CPU takes only the three tiles.
    """

    block_q: int | None = None
    """The workgroup tile along M: query rows."""
    block_v: int | None = None
    """The workgroup tile along N: columns of V."""
    block_kv: int | None = None
    """The reduction tile along K2: keys."""
    warps_m: int | None = None
    warps_n: int | None = None
    intrinsic: str | None = None
    """The matrix instruction under IREE's name, such as "MFMA_F32_32x32x8_F16"."""
    waves_per_eu: int | None = None
    """The occupancy to keep registers for, on AMD GPUs."""
    flush_denormals: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in _LIMITS:
                object.__setattr__(self, name, whole_number(name, value, 1, _LIMITS[name]))
            elif name == "flush_denormals":
                object.__setattr__(self, name, flag(name, value))
            elif not isinstance(value, str):
                raise InputError(f"intrinsic must be a name, got {shown(value)}")

    def given(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Lowering:
    """A spec with every choice made."""

    target: Target
    block_q: int
    block_v: int
    block_kv: int
    depth: int = 1
    """What the head size of q and k is padded to a multiple of."""
    warps_m: int = 1
    warps_n: int = 1
    intrinsic: Intrinsic | None = None
    waves_per_eu: int | None = None
    flush_denormals: bool = True

    @property
    def spec(self) -> TuningSpec:
        tiles = TuningSpec(block_q=self.block_q, block_v=self.block_v, block_kv=self.block_kv)
        if not self.intrinsic:
            return tiles
        return replace(
            tiles, warps_m=self.warps_m, warps_n=self.warps_n, intrinsic=self.intrinsic.name,
            waves_per_eu=self.waves_per_eu, flush_denormals=self.flush_denormals,
        )  # fmt: skip

    @property
    def flags(self) -> tuple[str, ...]:
        """On a CPU, IREE would otherwise add up a row's weights one lane at a time."""
        by_vector = () if self.intrinsic else ("--iree-llvmcpu-reassociate-fp-reductions",)
        return (*self.target.flags, *by_vector)

    @property
    def multiples(self) -> dict[str, int]:
        """What each loop's length is padded to a multiple of."""
        return {"m": self.block_q, "n": self.block_v, "k1": self.depth, "k2": self.block_kv}

    def compilation_info(self, loops: Sequence[str]) -> str:
        """Every loop before "m" is over batch entries or heads."""
        outer = dict.fromkeys(loops[: loops.index("m")], 1)
        workgroup = _along(loops, outer | {"m": self.block_q, "n": self.block_v})
        reduction = _along(loops, {"k2": self.block_kv})
        if self.intrinsic:
            config = (
                f"#iree_gpu.lowering_config<{{workgroup = {workgroup}, reduction = {reduction}, "
                "promote_operands = [1, 2]}>"
            )
            pipeline = self._gpu_pipeline()
        else:
            rows = next(n for n in range(_CPU_ROWS, 0, -1) if self.block_q % n == 0)
            vector = _along(loops, outer | {"m": rows, "n": self.block_v})
            config = (
                f"#iree_cpu.lowering_config<distribution = {workgroup}, "
                f"vector_common_parallel = {vector}, vector_reduction = {reduction}>"
            )
            pipeline = "#iree_cpu.pipeline<LinalgExtTileAndVectorize>"
        return (
            f"#iree_codegen.compilation_info<\n  lowering_config = {config},\n"
            f"  translation_info = #iree_codegen.translation_info<pipeline = {pipeline}>>"
        )

    def product_configs(self, loops: Sequence[str]) -> list[str]:
        """The other half of a GPU's spec: without it, `compilation_info` is ignored or hangs."""
        if not self.intrinsic:
            return []
        warps = _along(loops, {"m": self.warps_m, "n": self.warps_n}, 1)
        # Column-major results of the first product feed the second without leaving registers.
        layout = ", col_major = true" if self.target.family == "amd" else ""
        # A deeper virtual intrinsic widens the first product's reads. One of the same depth takes
        # its operand as the first product leaves it, and so serves the second.
        named, real = self.intrinsic, self.intrinsic.real or self.intrinsic
        first, second = (named, real) if named.k > real.k else (real, named)
        return [
            f"{product}_attrs = {{lowering_config = #iree_gpu.lowering_config<{{"
            f"mma_kind = #iree_gpu.{'virtual_' * bool(mma.real)}mma_layout<{mma.name}{layout}>, "
            f"promote_operands = [1], subgroup_basis = [{warps}, "
            f"{[index for index, loop in enumerate(loops) if loop != absent]}]}}>}}"
            for product, mma, absent in (("qk", first, "n"), ("pv", second, "k1"))
        ]

    def _gpu_pipeline(self) -> str:
        settings = []
        if self.waves_per_eu:
            settings.append(f'llvm_func_attrs = {{"amdgpu-waves-per-eu" = "{self.waves_per_eu}"}}')
        if self.flush_denormals:
            mode = '#iree_codegen.denormal_fp_math<"preserve-sign">'
            settings.append(f"iree_codegen.denormal_fp_math_f32 = {mode}")
        warp = self.target.warp_size
        return (
            "#iree_gpu.pipeline<VectorDistribute> "
            f"workgroup_size = [{self.warps_m * self.warps_n * warp}] subgroup_size = {warp}, "
            f"{{{', '.join(settings)}}}"
        )


def choose(
    spec: TuningSpec, target: Target, element: str, sizes: Mapping[str, int]
) -> Lowering | None:
    """None leaves all to IREE: the GPU has no matrix instruction for `element`.

    `sizes` has the lengths of the loops m, n, k1 and k2, and in "outer" the product of the others.
    """
    if target.family == "cpu":
        _refuse(set(spec.given()) - set(_TILES), "applies only to GPUs")
        return Lowering(
            target,
            spec.block_q or _even_tile(sizes["m"], 64, _CPU_ROWS),
            spec.block_v or _even_tile(sizes["n"], 128, 16),
            spec.block_kv or cpu_keys(sizes["k1"], sizes["n"]),
        )
    if not target.intrinsics_for(element):
        _refuse(
            set(spec.given()), f"needs a matrix instruction for {element}: {target.name} has none"
        )
        return None
    if target.family != "amd":
        _refuse({"waves_per_eu"} & set(spec.given()), "applies only to AMD GPUs")
    return _for_gpu(spec, target, _intrinsic(spec, target, element, sizes), sizes)


def _intrinsic(
    spec: TuningSpec, target: Target, element: str, sizes: Mapping[str, int]
) -> Intrinsic:
    offered = {it.name.upper(): it for it in target.intrinsics_for(element)}
    if spec.intrinsic is not None:
        if spec.intrinsic.upper() in offered:
            return offered[spec.intrinsic.upper()]
        names = ", ".join(it.name for it in offered.values())
        raise InputError(
            f"intrinsic must be one of {names} for {element} on {target.name}, "
            f"got {shown(spec.intrinsic)}"
        )
    # The large instruction reads less from shared memory, but makes a quarter of the workgroups.
    is_large = (
        sizes["m"] >= 128
        and sizes["outer"] * sizes["m"] >= 128 * _ENOUGH_WORKGROUPS
        and max(sizes["n"], sizes["k1"]) <= 128
        and all(
            (tile or 32 * warps) % (32 * warps) == 0
            for tile, warps in (
                (spec.block_q, spec.warps_m or 1),
                (spec.block_v, spec.warps_n or 1),
                (spec.block_kv, 1),
            )
        )
    )
    real = (it for it in offered.values() if not it.real)
    return min(real, key=lambda it: (it.m != (32 if is_large else 16), it.k))


def _for_gpu(
    spec: TuningSpec, target: Target, mma: Intrinsic, sizes: Mapping[str, int]
) -> Lowering:
    strips = spec.block_q // mma.m if spec.block_q else ceil_div(sizes["m"], mma.m)
    fitting = (n for n in (4, 2, 1) if (strips % n == 0 if spec.block_q else strips >= n))
    warps_m, warps_n = spec.warps_m or next(fitting), spec.warps_n or 1
    if warps_m * warps_n * target.warp_size > _MAX_THREADS:
        most = _MAX_THREADS // target.warp_size
        raise InputError(f"warps_m x warps_n must be at most {most} on {target.name}")
    steps = {"block_q": mma.m * warps_m, "block_v": mma.n * warps_n, "block_kv": max(mma.n, mma.k)}
    for name, step in steps.items():
        if (getattr(spec, name) or step) % step:
            raise InputError(
                f"{name} must be a multiple of {step} with {mma.name} and {warps_m} x {warps_n} "
                f"warps, got {getattr(spec, name)}"
            )
    # IREE cannot share a tile of a width such as 80 or 96 among a workgroup's threads.
    return Lowering(
        target,
        spec.block_q or steps["block_q"],
        spec.block_v or round_up(min(power_of_two(sizes["n"], 16), 128), steps["block_v"]),
        spec.block_kv or max(32, steps["block_kv"]),
        power_of_two(sizes["k1"], 16, mma.k),
        warps_m,
        warps_n,
        mma,
        spec.waves_per_eu or (2 if target.family == "amd" else None),
        spec.flush_denormals is not False,
    )


def cpu_keys(head_size: int, value_size: int) -> int:
    """Keys in one step on a CPU. The step is unrolled, so large heads take fewer."""
    return 32 if head_size + value_size <= 128 else 16


def _even_tile(length: int, most: int, step: int) -> int:
    """The smallest multiple of `step` that covers `length` in as few tiles as `most` would."""
    return round_up(ceil_div(length, ceil_div(length, most)), step)


def _along(loops: Sequence[str], values: Mapping[str, int], otherwise: int = 0) -> list[int]:
    return [values.get(loop, otherwise) for loop in loops]


def _refuse(fields: set[str], reason: str) -> None:
    if fields:
        raise UnsupportedError(f"the tuning spec's {min(fields)} {reason}")
