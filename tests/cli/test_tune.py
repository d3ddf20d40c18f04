import pytest
from optional import require
from recording import record, records_file  # noqa: F401
from support import random_qkv

from anyattn import Tiles, workbench
from anyattn.workbench._bench.budget import Budget
from anyattn.workbench._tune import search

NAME = "attention_4x50x16x16x300xf32"


@pytest.mark.parametrize("flags", [(), ("--backward",)], ids=str)
def test_a_search_on_the_real_clock(command, monkeypatch, flags):
    if flags:
        require("torch")
    monkeypatch.setattr(search, "_SIZES", [48])
    monkeypatch.setattr(search, "_FURTHEST", 1000)
    monkeypatch.setattr(Budget, "_flops_per_second", 1e10)
    status, out, err = command("tune", NAME, "--kv-heads", "2", "--max-seconds", "600", *flags)
    kept = workbench.tuning_records()
    assert status == 0 and out.startswith(f"{NAME}: {'tuned' if kept else 'unchanged'}: ")
    assert "rejected" not in out and "block_kv 48: " in err
    assert ("training" in err) == bool(flags)


def test_listing_and_removing(command):
    sizes = {"heads": 4, "kv_heads": 4, "head_size": 16, "value_size": 16}
    _, *others = (record(random_qkv(rows, 9, **sizes), Tiles(rows)) for rows in (40, 100, 200))
    assert command("info").row("tuning records").startswith("3 in ")
    assert command("tune", "--list").out.count("the default on mine") == 3
    assert "mine" not in command("tune", "--list", "--backend", "iree").out
    listed = command("tune", "--list", NAME).out
    assert "float32, head size 16, group 1, queries 33 to 64\n  block_q 40: 1.50x" in listed
    assert command("tune", "--remove", NAME, "--causal").out == "records removed: 0\n"
    assert command("tune", "--remove", NAME).out.endswith("records removed: 1\n")
    assert list(workbench.tuning_records()) == others
    assert command("tune", "--remove-all").out.endswith("records removed: 2\n")
    assert workbench.tuning_records() == ()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give a PROBLEM"),
        ("--remove", "give a PROBLEM"),
        ("4x50", "not a problem name"),
        ("--suite huge", "suite must be"),
        ("--suite models --group startup", "no problem to tune"),
        (f"{NAME} --backend reference", "no kernel"),
        (f"{NAME} --backend tpu", "backend must be"),
        (f"{NAME} --max-seconds 0", "max_seconds"),
        (f"{NAME} --max-seconds nan", "max_seconds"),
        (f"{NAME} --remove-all", "takes no problems"),
        ("--list --remove-all", "cannot go with"),
        ("--list --threads 2", "cannot go with"),
    ],
)
def test_refusals(refusal, arguments, cause):
    assert cause in refusal("tune", *arguments.split())
