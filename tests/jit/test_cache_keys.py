"""When a cached kernel is reused, and when it must not be."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import pytest
from processes import posix_only, run_isolated, run_script
from support import assert_matches_reference, random_qkv
from targets import program_of

import anyattn
from anyattn._jit import cache, compiler
from anyattn._jit.target import host_target


def each_field_changed(record):
    return [replace(record, **{field.name: "changed"}) for field in fields(record)]


@pytest.mark.parametrize("queries", [1, 77])
def test_every_field_of_the_spec_and_target_is_in_the_key(queries):
    program, target = program_of(*random_qkv(queries, 9)), host_target()
    pairs = [(program, target)]
    pairs += [(program, other) for other in each_field_changed(target)]
    pairs += [(replace(program, spec=spec), target) for spec in each_field_changed(program.spec)]
    assert len({cache.key_of(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("version", ["llvmlite.__version__", "llvmlite.binding.llvm_version_info"])
def test_the_compilers_version_is_in_the_key(version, monkeypatch):
    before = cache.key_of("program", host_target())
    monkeypatch.setattr(version, "changed")
    assert cache.key_of("program", host_target()) != before


@posix_only
def test_the_key_follows_the_source_that_was_imported(tmp_path):
    package = shutil.copytree(Path(anyattn.__file__).parent, tmp_path / "anyattn")

    def key(after_import=""):
        script = f"from anyattn._jit import cache\n{after_import}\nprint(cache.key_of(0, 0))"
        return run_script(script, PYTHONPATH=tmp_path)

    original = key()
    (package / ".#api.py").symlink_to("an editor's lock")
    upgrade = f"with open({str(package / '_jit' / 'vectors.py')!r}, 'a') as f: f.write('#')"
    assert key(upgrade) == original
    assert key() != original


def attend(may_compile):
    if not may_compile:
        compiler.object_code = None
    assert_matches_reference(*random_qkv(1, 9), causal=True)


def test_processes_that_start_together_leave_one_kernel_for_the_next(tmp_path):
    def start(may_compile, hash_seed):
        run_isolated(attend, may_compile, ANYATTN_CACHE_DIR=tmp_path, PYTHONHASHSEED=hash_seed)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(start, [True] * 3, range(3)))
    assert len(os.listdir(tmp_path / "kernels")) == 2  # The native entry, and the kernel.
    start(False, 3)


def decode_growing_lengths():
    q, k, v = random_qkv(1, 1000, batch=2, heads=4, kv_heads=2)
    for length in range(1, 1001):
        keys, values = k[:, :, :length], v[:, :, :length]
        anyattn.attention(q, keys, values, causal=True)
        anyattn.attention(q, keys.copy(), values.copy(), scale=1 / length, window=(length // 2, 0))
        anyattn.attention(q, k, v, kv_lengths=[length, length // 2], q_offset=length)


def test_a_growing_cache_compiles_a_handful_of_kernels(tmp_path):
    run_isolated(decode_growing_lengths, ANYATTN_CACHE_DIR=tmp_path)
    assert 1 <= len(os.listdir(tmp_path / "kernels")) <= 4
