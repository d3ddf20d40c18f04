from pathlib import Path

from optional import require

PROBLEM = "attention_4x64x32x32x64xf16"


def test_it_reports_the_files_the_spec_and_the_resources(command):
    require("iree.compiler")
    flags = ("--block-kv", "64", "--no-flush-denormals", "--runtime-scale", "--mask", "additive")
    Path("out").mkdir()
    Path(f"out/{PROBLEM}_gfx942.error.txt").write_text("of an earlier failure, so to be removed")
    done = command("export", "mlir", PROBLEM, "--target", "gfx942", "-o", "out", *flags)
    assert (done.status, done.err) == (0, "")
    assert all(str(path) in done.out for path in Path("out").iterdir())
    assert Path(f"out/{PROBLEM}_gfx942.vmfb").stat().st_size
    source = Path(f"out/{PROBLEM}_gfx942.mlir").read_text()
    assert "%mask: tensor<64x64xf32>, %scale: tensor<f32>)" in source
    assert (done.row("block_kv"), done.row("flush_denormals")) == ("64", "False")
    assert int(done.row("registers")) > int(done.row("spills")) == 0
    assert done.row("shared (LDS)").endswith("bytes")


def test_it_can_leave_out_the_tuning_and_the_compilation(command):
    done = command("export", "mlir", PROBLEM, "--target=cpu", "--no-tuning", "--no-compile", "-o=.")
    assert (done.row("wrote"), done.row("tuning")) == (f"{PROBLEM}_cpu.mlir", "left to IREE")


def test_refusals(refusal):
    require("iree.compiler")
    start = ("export", "mlir", PROBLEM, "-o", "out")
    assert "--no-tuning cannot go with --warps-m" in refusal(*start, "--no-tuning", "--warps-m=2")
    message = refusal(*start, "--target", "cpu", "--timeout", "0.01")
    assert "ended after 0.01 s" in message
    assert Path(message.split()[-1]).is_file()
