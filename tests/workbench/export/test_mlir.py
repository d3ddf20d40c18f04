"""Exported modules: their results on the CPU, and their assembly for GPUs."""

import re
import subprocess

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, random_mask, random_qkv, random_stored

from anyattn import InputError, UnsupportedError
from anyattn._backends.iree.kernel import load
from anyattn._cli import main as cli
from anyattn.workbench import TuningSpec, export_mlir, export_mlir_batch

SDXL = "attention_20x4096x64x64x4096xf16"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    require("iree.compiler")
    return lambda problem, **options: export_mlir(problem, tmp_path_factory.mktemp("m"), **options)


@pytest.fixture
def on_cpu(export):
    require("iree.runtime")

    def build(problem, **options):
        main = load(export(problem, target="cpu", **options).vmfb.read_bytes(), "local-sync")
        return lambda *arrays: np.array(main(*arrays).to_host())

    return build


def scalars(*values):
    return [np.array(value, np.float32) for value in values]


def test_dynamic_grouped_heads_with_causal_and_a_scale(on_cpu):
    """There are more queries than keys, so the first rows see none."""
    main = on_cpu(
        "6x37x20x9x29xf16", kv_heads=2, causal=True, runtime_scale=True, dynamic=True
    )  # fmt: skip
    for batch, kv_heads, scale in ((1, 1, 0.4), (3, 2, -0.3), (2, 4, 0)):
        q, k, v = random_qkv(
            37, 29, batch=batch, heads=3 * kv_heads, kv_heads=kv_heads, head_size=9,
            value_size=20, dtype="float16",
        )  # fmt: skip
        out = main(q, k, v, *scalars(scale))
        assert out.dtype == np.float16
        assert_accurate(out, exact_attention(q, k, v, causal=True, scale=scale)[0])
    for wrong in ((q[:1], k, v), (q[:, :4], k, v), (q, k, v[:, :1])):
        with pytest.raises(Exception, match="does not match the other arguments"):
            main(*map(np.ascontiguousarray, wrong), *scalars(1))


@pytest.mark.parametrize(
    ("name", "dtype", "mask_kind", "axes", "mask_shape"),
    [
        ("i8", "int8", "bool", "qk", (70, 81)),
        ("f8E4M3FNUZ", "float8_e4m3fnuz", "additive", "bqk", (2, 70, 81)),
        ("i32", "int32", "bool", "bhqk", (2, 4, 70, 81)),
    ],
)
def test_quantised_inputs_with_their_scales_and_a_mask(
    on_cpu, name, dtype, mask_kind, axes, mask_shape
):
    main = on_cpu(
        f"8x70x8x8x81x{name}", heads=4, kv_heads=2, causal=True, mask=mask_kind, mask_axes=axes,
        qkv_scales=True, tuning=TuningSpec(block_kv=8),
    )  # fmt: skip
    shapes = (2, 4, 70, 8), (2, 2, 81, 8), (2, 2, 81, 8)
    pairs = [random_stored(shape, dtype, seed=seed) for seed, shape in enumerate(shapes)]
    arrays, scales = zip(*pairs, strict=True)
    mask = random_mask(mask_shape, "bool" if mask_kind == "bool" else "float32")
    hidden = False if mask_kind == "bool" else -np.inf
    mask[..., 3, :15] = hidden  # Causality hides the rest of this row.
    mask[..., 60, :40] = hidden
    if mask_kind == "additive":
        mask[..., 5, :] = np.finfo(np.float32).min
    exact, _ = exact_attention(
        *arrays, causal=True, mask=mask[:, None] if axes == "bqk" else mask,
        **dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True)),
    )  # fmt: skip
    assert not exact[:, :, 3].any()
    assert_accurate(main(*arrays, mask, *scalars(*scales)), exact)


def test_tiles_on_the_cpu_with_one_head_and_a_fixed_scale(on_cpu):
    tuning = TuningSpec(block_q=6, block_v=16, block_kv=4)
    q, k, v = random_qkv(13, 12, head_size=1, value_size=33)
    out = on_cpu("1x13x33x1x12xf32", scale=1, tuning=tuning)(q, k, v)
    assert_accurate(out, exact_attention(q, k, v, scale=1)[0])


@pytest.mark.parametrize("mask_kind", [None, "additive"])
def test_a_key_spoils_only_the_rows_that_see_it(on_cpu, mask_kind):
    main = on_cpu("4x37x20x9x50xf32", kv_heads=2, causal=True, mask=mask_kind, layout="bmk")
    mask = random_mask((37, 50), "float32") if mask_kind else None
    for name, poison in (("k", np.nan), ("v", np.nan), ("v", -np.inf), ("q", np.nan)):
        arrays = random_qkv(37, 50, heads=4, kv_heads=2, head_size=9, value_size=20)
        arrays["qkv".index(name)][0, 0, 33, 3] = poison
        if mask_kind:
            mask[:, 7], arrays[1][0, 1, 7], arrays[2][0, 1, 7] = -np.inf, np.inf, np.nan
        out = main(*(it[0] for it in arrays), *([mask] if mask_kind else []))[None]
        exact, _ = exact_attention(*arrays, causal=True, mask=mask)
        finite = np.isfinite(exact)
        assert 0.7 < finite.mean() < 1
        np.testing.assert_array_equal(out[~finite], exact[~finite])
        assert_accurate(np.where(finite, out, 0), np.where(finite, exact, 0))


def test_irees_benchmark_runs_a_module_with_that_tools_inputs(export):
    require("iree.runtime")
    written = export("attention_bmnk1k2_3x40x8x16x24xfp16", target="cpu", layout="bmk")
    inputs = [f"--input={it}xf16" for it in ("3x40x16", "3x24x16", "3x24x8")]
    command = [
        require("iree.runtime.benchmark").benchmark_exe(), f"--module={written.vmfb}",
        "--device=local-sync", "--function=main", "--benchmark_min_time=2x", *inputs,
    ]  # fmt: skip
    assert "BM_main" in subprocess.check_output(command, text=True, timeout=120)


def test_a_dynamic_module_of_three_axes(on_cpu):
    main = on_cpu("attention_bshd_2x4x2x5x8x8x9xf32", layout="bmk", dynamic=True)
    q, k, v = random_qkv(5, 9, heads=6, kv_heads=3)
    assert_accurate(main(q[0], k[0], v[0])[None], exact_attention(q, k, v)[0])
    with pytest.raises(Exception, match="axis 0 of q does not match"):
        main(q[0, :4], k[0], v[0])


def test_a_list_goes_on_past_a_failure(tmp_path, capsys):
    (path := tmp_path / "in.csv").write_text(
        "batch,heads,kv_heads,S,D,causal,window_left\n"
        "1,4,4,8,300,no,\n1,4,4,8,8,no,\n2,2,1,8,8,yes,\n1,4,4,8,8,yes,3\n"
    )
    batch = export_mlir_batch((), tmp_path / "out", problems_file=path, layout="bmk")
    plain = "attention_4x8x8x8x8xf32"
    assert list(batch.written) == [plain, f"{plain}_h2_kv1_causal"]
    assert "%k: tensor<2x8x8xf32>" in batch.written[f"{plain}_h2_kv1_causal"].mlir.read_text()
    assert "up to 256" in batch.failed["attention_4x8x300x300x8xf32"] and not batch.ok
    assert "window=(3, None)" in batch.skipped[plain]
    assert len(list((tmp_path / "out").iterdir())) == 2
    assert cli(["export", "mlir", "--problems", str(path), "-o", str(tmp_path)]) == 1
    assert capsys.readouterr().out.endswith("written: 2, failed: 1, skipped: 1\n")
    assert cli(["export", "mlir", "--suite", "bert", "--dtype", "bf16", "-o", str(tmp_path)]) == 0
    assert (tmp_path / "attention_12x384x64x64x384xbf16.mlir").exists()
    with pytest.raises(InputError, match="layout must be one of"):
        export_mlir_batch([SDXL, SDXL], tmp_path, layout="bshd")


@pytest.fixture(scope="module")
def sdxl(export):
    return export(SDXL, target="gfx942")


def matrix_instructions(written):
    return re.findall(r"v_mfma_\w+", written.report.code["amdgcn"])


def setting(written, name):
    return int(re.search(rf"\.{name}:? +(\d+)", written.report.code["amdgcn"])[1])


def test_the_defaults_for_a_large_problem(sdxl):
    assert sdxl.tuning == TuningSpec(
        block_q=128, block_v=64, block_kv=32, warps_m=4, warps_n=1,
        intrinsic="MFMA_F32_32x32x8_F16", waves_per_eu=2, flush_denormals=True,
    )  # fmt: skip
    assert set(matrix_instructions(sdxl)) == {"v_mfma_f32_32x32x8_f16"}
    assert setting(sdxl, "amdhsa_float_denorm_mode_32") == 0
    assert setting(sdxl, "max_flat_workgroup_size") == 4 * 64
    assert 64 < sdxl.report.registers == setting(sdxl, "vgpr_count") <= 128
    assert sdxl.report.spills == 0
    assert sdxl.report.shared_bytes == setting(sdxl, "group_segment_fixed_size") > 0
    assert [path.suffix for path in sdxl.files if path.stat().st_size] == [
        ".mlir",
        ".vmfb",
        ".rocmasm",
    ]


def test_tiles_warps_and_flushing_reach_the_assembly(export, sdxl):
    """A warp gets twice the rows and twice the keys, so four times the products."""
    spec = TuningSpec(block_q=128, block_kv=64, warps_m=2, flush_denormals=False)
    tuned = export(SDXL, target="gfx942", tuning=spec, causal=True, kv_heads=10)
    kernels = re.findall(r"\.amdhsa_kernel (\w+)", tuned.report.code["amdgcn"])
    assert [it for it in kernels if "attention" in it] == kernels[:1], "none first writes a mask"
    assert len(matrix_instructions(tuned)) == 4 * len(matrix_instructions(sdxl))
    assert tuned.report.shared_bytes > 1.9 * sdxl.report.shared_bytes
    assert setting(tuned, "max_flat_workgroup_size") == 2 * 64
    assert setting(tuned, "amdhsa_float_denorm_mode_32") == 3


def test_the_intrinsic_and_waves_reach_the_assembly_with_one_head(export):
    """IREE's own choice, and ours for so few rows, is 16 x 16 x 16."""
    spec = TuningSpec(intrinsic="mfma_f32_32x32x8_f16", warps_m=4, warps_n=2, waves_per_eu=8)
    tuned = export("1x4096x64x64x4096xf16", target="gfx942", tuning=spec)
    assert set(matrix_instructions(tuned)) == {"v_mfma_f32_32x32x8_f16"}
    assert tuned.report.registers <= 512 // 8
    assert tuned.report.spills > 0


@pytest.mark.parametrize(
    ("dtype", "intrinsic", "instruction"),
    [
        ("f16", "VMFMA_F32_32x32x16_F16", "v_mfma_f32_32x32x8_f16"),
        ("f8E4M3FNUZ", "VMFMA_F32_16x16x32_F8E4M3FNUZ", "v_mfma_f32_16x16x32_fp8_fp8"),
    ],
)
def test_a_virtual_intrinsic_serves_one_product(export, dtype, intrinsic, instruction):
    spec = TuningSpec(intrinsic=intrinsic)
    tuned = export(f"2x128x64x64x64x{dtype}", target="gfx942", tuning=spec)
    assert tuned.mlir.read_text().count(f"virtual_mma_layout<{intrinsic}") == 1
    assert (set(matrix_instructions(tuned)), tuned.report.spills) == ({instruction}, 0)


@pytest.mark.parametrize(
    ("problem", "target", "options", "instruction"),
    [
        ("1x100x24x24x77xbf16", "gfx942", {"causal": True}, "v_mfma_f32_16x16x16_bf16"),
        ("8x1x32x32x64xf8E4M3FNUZ", "mi300x", {"kv_heads": 2}, "v_mfma_f32_16x16x32_fp8_fp8"),
        ("8x64x32x32x64xi8", "gfx1100", {"dynamic": True, "qkv_scales": True}, "v_wmma_f32"),
        ("2x64x32x32x64xf8E4M3FN", "sm_80", {"mask": "bool"}, "mma.sync.aligned.m16n8k16"),
    ],
)
def test_any_shape_gets_matrix_instructions(export, problem, target, options, instruction):
    report = export(problem, target=target, **options).report
    assert instruction in report.code["ptx" if target == "sm_80" else "amdgcn"]
    assert report.shared_bytes > 0
    assert report.spills == (None if target == "sm_80" else 0)


def test_without_a_target_nothing_is_tuned_or_compiled(tmp_path):
    written = export_mlir("20X4096x64x64x4096xF16", tmp_path)
    assert written.files == (tmp_path / f"{SDXL}.mlir",)
    assert (written.vmfb, written.tuning, written.report) == (None, None, None)
    assert '"iree_linalg_ext.attention"' in written.mlir.read_text()
    assert "compilation_info" not in written.mlir.read_text()


def test_new_source_takes_away_what_was_compiled_from_the_old(tmp_path):
    require("iree.compiler")
    name = "attention_1x32x16x16x32xf32"
    other = export_mlir(name, tmp_path, target="gfx942", compile=False).mlir.with_suffix(".vmfb")
    old = export_mlir(name, tmp_path, target="cpu")
    for kept in (other, old.mlir.with_suffix(".error.txt"), old.mlir.with_suffix(".notes")):
        kept.write_text("earlier")
    before = set(tmp_path.iterdir())
    export_mlir(name, tmp_path, target="cpu", causal=True, compile=False)
    gone = {"".join(path.suffixes) for path in before - set(tmp_path.iterdir())}
    assert gone - {".warnings.txt"} == {".vmfb", ".s", ".error.txt"} and other.exists()


def test_the_old_source_stays_if_its_products_cannot_be_removed(tmp_path):
    require("iree.compiler")
    old = export_mlir(SDXL, tmp_path, target="cpu", compile=False).mlir
    before = old.read_bytes()
    old.with_suffix(".vmfb").mkdir()
    with pytest.raises(InputError, match="cannot remove the outdated"):
        export_mlir(SDXL, tmp_path, target="cpu", causal=True, compile=False)
    assert old.read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_a_failure_is_kept_beside_the_last_export(tmp_path):
    require("iree.compiler")
    old = export_mlir(SDXL, tmp_path, target="gfx942", compile=False).mlir
    before = old.read_bytes()
    with pytest.raises(UnsupportedError, match="compiler failed") as failure:
        export_mlir(SDXL, tmp_path, target="gfx942", tuning=TuningSpec(block_v=96))
    diagnostics = old.with_suffix(".error.txt")
    assert str(diagnostics) in str(failure.value)
    assert re.search(r"--iree-rocm-target=gfx942.*error:", diagnostics.read_text(), re.DOTALL)
    assert "96" in old.with_suffix(".error.mlir").read_text()
    assert old.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm_9"}, "no target 'sm_9'"),
        ({"target": "--help"}, "no target"),
        ({"target": 942}, "no target"),
        ({"tuning": TuningSpec(block_q=64)}, "needs a target"),
        ({"tuning": {"block_q": 64}}, "must be a TuningSpec"),
        ({"target": "cpu", "tuning": TuningSpec(warps_m=2)}, "warps_m applies only to GPUs"),
        ({"target": "sm_80", "tuning": TuningSpec(waves_per_eu=2)}, "only to AMD"),
        ({"target": "gfx942", "tuning": TuningSpec(block_kv=24)}, "multiple of 16"),
        ({"target": "gfx942", "tuning": TuningSpec(block_q=8)}, "multiple of"),
        ({"target": "gfx942", "tuning": TuningSpec(warps_m=8, warps_n=4)}, "at most 16"),
        ({"target": "gfx1100", "tuning": TuningSpec(intrinsic="MFMA")}, "one of WMMA"),
        ({"layout": "bmk", "dynamic": True, "mask": "bool", "mask_axes": "bqk"}, "no batch"),
        ({"mask": "int"}, "mask must be one of"),
        ({"mask_axes": "bqk"}, "without a mask"),
        ({"scale": 1, "runtime_scale": True}, "not both"),
        ({"scale": 1e300}, "at most"),
        ({"scale": float("nan")}, "finite"),
        ({"timeout": 0}, "above 0"),
        ({"heads": 0}, "whole number"),
        ({"problem": "1x8x8x8x8xf64"}, "float64"),
        ({"problem": "1x8x8x257x8xf32"}, "up to 256"),
        ({"problem": "999999999x999999999x8x8x8xf32"}, "elements"),
        ({"problem": "1x8x8x8x8xf32", "target": "sm_80", "tuning": TuningSpec(block_q=16)}, "none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_writes_nothing(tmp_path, options, message):
    require("iree.compiler")
    with pytest.raises((InputError, UnsupportedError), match=message):
        export_mlir(**{"problem": SDXL, "directory": tmp_path / "new", **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("field", [{"block_q": 0}, {"intrinsic": 1}, {"flush_denormals": "no"}])
def test_a_spec_checks_its_fields(field):
    with pytest.raises(InputError, match=next(iter(field))):
        TuningSpec(**field)
