import json
import sys

import pytest
from optional import require
from processes import run_script

import anyattn
from anyattn import workbench

NAME = "attention_2x512x16x16x512xf32"


def test_the_backward_kernel_for_another_processor(command):
    done = command("inspect", NAME, "--target", "aarch64", "--backward", "--block-kv", "32")
    assert (done.status, done.row("kernel")) == (0, "backward")
    assert done.row("target").startswith("neon") and done.row("tiles").endswith("block_kv 32")
    assert 16 < int(done.row("registers")) <= 32 and done.row("listings") == "llvm, assembly"


def test_one_listing_is_all_that_is_printed(command):
    done = command("inspect", NAME, "--target", "avx2", "--listing", "assembly")
    assert "vfmadd" in done.out and "listings" not in done.out


def test_json_holds_the_whole_report(command):
    flags = ("--backend", "webgpu", "--target", "baseline", "--causal", "--block-q", "16")
    report = workbench.inspect(
        NAME, backend="webgpu", target="baseline", causal=True, tiles=anyattn.Tiles(16)
    )
    assert json.loads(command("inspect", NAME, *flags, "--json").out) == vars(report) | {
        "version": 1
    }
    assert "block_q 16" in report.plan["tiles"] and "@compute" in report.code["wgsl"]
    assert command("inspect", NAME, *flags).row("shared memory") == f"{report.shared_bytes} bytes"


@pytest.mark.parametrize(
    "flags", ["--mask bool", "--mask additive --mask-axes bhqk", "--qkv-scales", "--page-size 16"]
)
def test_an_option_of_the_exports_changes_the_code(command, flags):
    listing = ("inspect", NAME, "--backend", "webgpu", "--listing", "wgsl")
    done = command(*listing, *flags.split())
    assert done.status == 0 and done.out != command(*listing).out


def test_the_reference_shows_its_source():
    assert "def backward" in workbench.inspect(NAME, backend="reference").code["python"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "PROBLEM"),
        (f"{NAME} --backend tpu", "backend must be"),
        (f"{NAME} --target sm_90", "unknown CPU target"),
        (f"{NAME} --backend triton --target avx2", "sm_89, sm_90"),
        (f"{NAME} --backend reference --target avx2", "no target"),
        (
            f"{NAME} --backend webgpu --backward",
            "gradients; back ends that do: cpu, reference, triton",
        ),
        (f"{NAME} --backend webgpu --listing ptx", "wgsl, wgsl-finish"),
        (f"{NAME} --json --listing llvm", "not both"),
        (f"{NAME} --block-q 99999", "block_q"),
        (f"{NAME} --mask-axes bqk", "without a mask"),
        (f"{NAME} --scale 1e39", "scale must lie"),
        (f"{NAME} --page-size 16 --backward", "gradients through pages"),
        ("1x8x8x8x8xi8 --backward", "quantised"),
        ("1x8x8x2000x8xf32", "head sizes above"),
    ],
)
def test_refusals(refusal, arguments, cause):
    assert cause in refusal("inspect", *arguments.split())


@pytest.mark.parametrize(
    "name", ["problem", "target", "tiles", "heads", "backward", "backend", "mask", "page_size"]
)
def test_an_argument_of_the_wrong_type(name):
    with pytest.raises(anyattn.InputError, match=name):
        workbench.inspect(**{"problem": NAME, name: [1.5]})


def test_info_says_what_to_install(command, monkeypatch):
    require("wgpu")
    assert command("info").row("webgpu").startswith("installed")
    for package in ("wgpu", "triton", "iree"):
        monkeypatch.setitem(sys.modules, package, None)
    done = command("info")
    assert done.row("cpu") == "usable"
    for name in ("webgpu", "triton", "iree"):
        assert done.row(name) == f"not installed: pip install 'anyattn[{name}]'"


def test_the_workbench_is_lazy_and_nothing_heavy_is_imported():
    script = """
import sys, anyattn
assert not {"anyattn.workbench", "anyattn.webgpu", "anyattn.workbench._bench"} & set(sys.modules)
assert not {"tabulate", "tqdm", "bs4"} & set(sys.modules)
assert anyattn.workbench.tune and anyattn.webgpu.to_device
from anyattn._cli import main
main(["info"])
heavy = "torch triton wgpu iree.compiler iree.runtime jax matplotlib filelock bs4".split()
print("imported:", *(name for name in heavy if name in sys.modules))
"""
    assert run_script(script).endswith("imported:")
