"""`anyattn bench --suite gpu` at small sizes: on the GPU, or else emulated."""

from backend_rules.triton import EMULATED
from gpu_check.rehearsal import small
from support import visible_keys

from anyattn import workbench
from anyattn.workbench._bench import race, timing
from anyattn.workbench._bench.suites import SUITES, Suite
from anyattn.workbench._bench.variants import make_workload

ONE_OF_EACH = {(it.group, it.variant, it.window): it for it in SUITES["gpu"].cases}.values()
FEW_KERNELS = {it.group: it for it in ONE_OF_EACH if it.group in ("train", "decode")}.values()


def test_flops_count_only_visible_scores():
    (case,) = (it for it in ONE_OF_EACH if it.variant == "documents")
    workload = make_workload(small(case, window=(3, 0)))
    ids = workload.document_ids
    visible = visible_keys(
        (1, 2, 40, 40), causal=True, window=(3, 0), mask_mod=lambda b, h, i, j: ids[i] == ids[j]
    )
    assert workload.flops_and_bytes()[0] == 4 * 16 * visible.sum()


def test_each_kind_of_case_is_checked_timed_and_written(gpu, monkeypatch, tmp_path):
    cases = tuple(small(it, device="cuda") for it in (FEW_KERNELS if EMULATED else ONE_OF_EACH))
    monkeypatch.setitem(SUITES, "gpu", Suite(cases, with_peers=True, device="cuda"))
    monkeypatch.setattr(race, "time_turn", lambda call, share: timing.time_once(call))
    workbench.bench(suite="gpu", backend="triton", rounds=1, csv=tmp_path / "gpu.csv")
    rows = workbench.read_results(tmp_path / "gpu.csv")
    assert [(it.name, it.ok, it.note) for it in rows] == [(it.name, True, "") for it in cases]
    assert [tuple(it.peer_microseconds) for it in rows] == [it.rivals for it in cases]
