"""The records' file: its format, its faults, and its writers."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unicodedata import category

import pytest
from drawing import seeded
from hypothesis import given
from hypothesis import strategies as st
from processes import posix_only
from recording import record
from support import random_qkv

import anyattn
from anyattn import Tiles, workbench
from anyattn._backends import dispatch, protocol
from anyattn._backends.records import store
from anyattn._backends.records.store import MAX_BYTES, decode, encode
from anyattn._backends.records.store import path as real_path
from anyattn._jit import cache
from anyattn.workbench._tune.managing import keep

FIXTURE = Path(__file__).with_name("records-v1.json")
VERSION_1 = FIXTURE.read_bytes()
(STORED,) = decode(VERSION_1).records
QKV = random_qkv(40, 9, heads=4, kv_heads=2, head_size=16, value_size=16)


@pytest.fixture
def put(records_file, monkeypatch):
    monkeypatch.setattr(protocol, "host_target", lambda: "avx2 (znver3)")
    records_file.parent.mkdir()
    return records_file.write_bytes


def record_in_use():
    dispatch.forget_plans()
    return anyattn.explain(*QKV, causal=True).record


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_is_used_however_an_editor_saved_it(put, encoding):
    put(VERSION_1.decode().replace("\n", "\r\n").encode(encoding))
    assert record_in_use().startswith("block_kv 48: 1.12x")
    assert json.loads(encode(workbench.tuning_records())) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    "data",
    [b"", VERSION_1[:200], b"\xff\0\xfe", b"[" * 100_000, b"[]", b'{"version": 1}', b"9" * 5000],
    ids=range(7),
)
def test_a_damaged_file_is_set_aside_with_one_warning(put, records_file, data, recwarn):
    put(data)
    assert record_in_use() is record_in_use() is None
    (aside,), (warning,) = records_file.parent.glob("damaged-*"), recwarn
    assert aside.read_bytes() == data and str(aside) in str(warning.message)
    keep(STORED)
    assert record_in_use()


def test_whole_records_outlive_a_damaged_one(put, records_file):
    document = json.loads(VERSION_1)
    document["records"].append(document["records"][0] | {"tiles": {"block_q": 0, "block_kv": 1}})
    put(json.dumps(document).encode())
    with pytest.warns(RuntimeWarning, match="record 2: tiles.block_q"):
        assert record_in_use()
    assert records_file.read_bytes() == encode([STORED])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it.pop("date"), "record 1: .*missing.*date"),
        (lambda it: it["calls"].update(group=True), r"record 1: .*int.*calls\.group"),
        (lambda it: it.update(speedup=-1), "record 1: .*speedup"),
        (lambda it: it.update(problems=["\x1b[2J"]), "record 1: .*problems"),
    ],
)
def test_damage_is_named_by_its_record_and_field(change, cause):
    document = json.loads(VERSION_1)
    change(document["records"][0])
    assert re.match(cause, decode(json.dumps(document).encode()).damage)


def test_a_file_past_the_limit_is_damaged():
    assert "16 MiB" in decode(VERSION_1 + b" " * MAX_BYTES).damage


def test_a_newer_format_is_left_untouched(put, records_file):
    put(newer := b'{"version": 2, "records": {"of": "another shape"}}')
    with pytest.warns(RuntimeWarning, match="newer"):
        assert record_in_use() is None
    for change in (lambda: workbench.tune("1x8x8x8x8xf32"), lambda: keep(STORED)):
        with pytest.raises(anyattn.InputError, match="newer"):
            change()
    assert records_file.read_bytes() == newer and not list(records_file.parent.glob("damaged-*"))


@posix_only
@pytest.mark.parametrize("make", [os.mkdir, getattr(os, "mkfifo", None)])
def test_what_is_no_file_fails_no_call(put, records_file, make):
    make(records_file)
    with pytest.warns(RuntimeWarning, match="not a regular file"):
        assert record_in_use() is None
    with pytest.raises(anyattn.InputError, match="not a regular file"):
        workbench.tune("1x8x8x8x8xf32")


def test_a_full_disk_loses_no_record(put, records_file, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    put(VERSION_1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(anyattn.InputError, match="No space"):
        record(QKV, Tiles(8))
    assert records_file.read_bytes() == VERSION_1


def test_pruning_the_kernels_leaves_the_records(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "path", real_path)
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    keep(STORED)
    for number in range(8):
        cache.write(f"{number:064x}", b"code")
    assert len(list(cache.folder().iterdir())) <= 2
    assert (tmp_path / "cache/tuning/records.json").read_bytes() == encode([STORED])


_WRITER = """
import dataclasses, os, signal, sys
from anyattn._backends.records import store
(old,) = store.decode(open(sys.argv[1], "rb").read()).records
if sys.argv[2] == "killed":
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
print(flush=True)
sys.stdin.read()
for size in range(1, 9):
    calls = dataclasses.replace(old.calls, device=sys.argv[2], head_size=size)
    store.change(lambda records: records | {calls: dataclasses.replace(old, calls=calls)})
"""


@posix_only
def test_concurrent_writers_and_a_killed_one_lose_nothing(tmp_path, recwarn):
    keep(STORED)
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", _WRITER, FIXTURE, name],
            env=os.environ | {"ANYATTN_CACHE_DIR": str(tmp_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for name in ("killed", "first", "second")
    ]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        assert STORED in workbench.tuning_records()
        time.sleep(0.02)
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL, 0, 0]
    keep(replace(STORED, speedup=2))
    assert len(workbench.tuning_records()) == 17 and not recwarn
    assert not list(tmp_path.glob("tuning/*.part"))


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def assert_usable_or_refused(data):
    records, damage, is_newer = decode(data)
    assert records or damage or is_newer or json.loads(data)["records"] == []
    assert decode(encode(records)) == (records, None, False)
    for it in records:
        assert {it.calls: it} and not {"Cc", "Cs"} & set(map(category, f"{it.calls} {it}"))


@seeded(100)
@given(st.data(), _VALUES | st.sampled_from([10**400, "\ud800", "\x1b[2J"]), st.booleans())
def test_any_value_in_any_field(data, value, drop):
    document = json.loads(VERSION_1)
    (entry,) = document["records"]
    parts = (document, entry, entry["calls"], entry["tiles"])
    part, name = data.draw(st.sampled_from([(part, name) for part in parts for name in part]))
    part.pop(name) if drop else part.update({name: value})
    assert_usable_or_refused(json.dumps(document).encode())


@seeded(100)
@given(st.integers(0, len(VERSION_1)), st.integers(0, 9), st.binary(max_size=4))
def test_any_change_of_bytes(start, length, new):
    assert_usable_or_refused(VERSION_1[:start] + new + VERSION_1[start + length :])
