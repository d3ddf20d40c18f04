"""`bench` and `tune` on exported modules."""

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, random_mask, random_qkv

from anyattn import InputError, Tiles, UnsupportedError
from anyattn._api import prepare
from anyattn._backends import iree
from anyattn._jit.target import host_target
from anyattn.workbench import bench, export_mlir, remove_tuning_records, tune
from anyattn.workbench._bench.budget import Budget
from anyattn.workbench._tune import running, search

PROBLEM = "attention_2x24x16x16x40xbf16"


@pytest.fixture(autouse=True)
def no_pilot(monkeypatch):
    """The budget's trial would compile a module for each of its sizes."""
    require("iree.compiler"), require("iree.runtime")
    monkeypatch.setattr(Budget, "_flops_per_second", 1e9)


def test_bench_checks_and_times_a_module(tmp_path):
    (path := tmp_path / "in.csv").write_text("S,D,window_left\n8,8,2")
    found = bench(PROBLEM, problems_file=path, backend="iree", target="cpu", rounds=1, threads=2)
    timed, window = found.results
    assert timed.ok and timed.machine.startswith("modules for") and 0 < timed.error < 0.01
    assert (window.status, window.note[-14:]) == ("skipped", "support window")


def test_a_mask_and_scales_reach_the_module():
    q, k, v = random_qkv(5, 9, batch=2, heads=2, dtype="float16")
    options = {"mask": random_mask((2, 1, 5, 9)), "q_scale": 0.5, "v_scale": 3.0}
    call = prepare(q, k, v, backend="reference", **options)
    run, read = iree.for_target("cpu").stage(call.problem, Tiles()).load(call.inputs, 1)
    assert_accurate(read(run()), exact_attention(q, k, v, **options)[0])


def test_an_export_takes_the_tiles_that_won(tmp_path, monkeypatch):
    """The first candidate is compiled and checked, and is then declared the winner."""

    def first_wins(trials, candidates, *rest):
        tiles = candidates.next_to(Tiles())
        trials.checked_calls(tiles)
        return search.Findings(tiles, search.Verdict(2.0, 0.02, False), 1)

    def exported(target):
        return export_mlir(PROBLEM, tmp_path, target=target, compile=False).tuning

    before = exported("cpu"), exported("avx2")
    monkeypatch.setattr(running, "search", first_wins)
    record = tune(PROBLEM, backend="iree", target="cpu", threads=1).results[0].record
    try:
        chosen = {name: size for name, size in vars(record.tiles).items() if size}
        assert exported("cpu").given() == before[0].given() | chosen != before[0].given()
        assert exported("avx2") == before[1]
    finally:
        remove_tuning_records([record])


def test_the_tuner_offers_a_gpu_only_tiles_that_fit_its_instruction():
    problem = prepare(*random_qkv(256, 256, dtype=np.float16), backend="reference").problem
    candidates = search.Candidates(iree.for_target("gfx942"), [problem])
    offered = list(iter(lambda: candidates.next_to(Tiles()), None))
    assert {Tiles(block_q=128), Tiles(block_kv=64)} <= set(offered)
    assert all((it.block_q or it.block_kv) % 16 == 0 for it in offered)


@pytest.mark.parametrize("command", [bench, tune])
def test_a_target_that_is_not_here(command, monkeypatch):
    foreign = "avx2" if host_target().architecture == "aarch64" else "aarch64"
    with pytest.raises(UnsupportedError, match=f"modules for {foreign} here, as this machine is"):
        command(PROBLEM, backend="iree", target=foreign)
    with pytest.raises(InputError, match="--target needs --backend iree"):
        command(PROBLEM, target="gfx942")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    with pytest.raises(UnsupportedError, match="IREE's runtime finds no hip device"):
        command(PROBLEM, backend="iree", target="gfx942")
