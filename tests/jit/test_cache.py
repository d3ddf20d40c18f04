"""Entries on disk: damage, privacy, and folders that cannot be used."""

import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jit.harness import Snippet
from processes import posix_only, run_isolated
from support import assert_matches_reference, random_qkv

from anyattn._jit import cache, loader
from anyattn._jit.target import host_target

KEY, CODE = "a" * 64, b"some machine code"
NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


class Kernel:
    def __init__(self):
        self.compilations = 0
        self.program = Snippet(self._count)
        self.path = cache.folder() / cache.key_of(self.program, host_target())

    def _count(self, *_):
        self.compilations += 1

    def load_afresh(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loader, "_libraries", {})
            assert loader.load(self.program, host_target(), "snippet")


def flip(path, index):
    entry = bytearray(path.read_bytes())
    entry[index] ^= 1
    path.write_bytes(entry)


def swap_for_another_entry(path):
    cache.write(KEY, cache.read(path.name))
    path.with_name(KEY).replace(path)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "flipped digest": lambda path: flip(path, 0),
    "flipped code": lambda path: flip(path, 100),
    "another key's": swap_for_another_entry,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}
if os.name == "posix":
    DAMAGE |= {
        "group-writable": lambda path: path.chmod(0o620),
        "world-writable": lambda path: path.chmod(0o602),
        "a pipe": lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
        "a dangling link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    }


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_once(damage):
    kernel = Kernel()
    kernel.load_afresh()
    kernel.load_afresh()
    assert kernel.compilations == 1
    DAMAGE[damage](kernel.path)
    kernel.load_afresh()
    kernel.load_afresh()
    assert kernel.compilations == 2


def test_a_full_folder_in_an_entrys_place_is_left_alone(folder):
    kernel = Kernel()
    (kernel.path / "kept").mkdir(parents=True)
    kernel.load_afresh()
    assert sorted(folder.rglob("*")) == [kernel.path, kernel.path / "kept"]


@posix_only
def test_another_users_entry_is_not_trusted(monkeypatch):
    cache.write(KEY, CODE)
    assert cache.read(KEY) == CODE
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert cache.read(KEY) is None


@posix_only
def test_modes_are_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        cache.write(KEY, CODE)
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, folder / KEY)]
    assert modes == [0o700, 0o700, 0o600]


@posix_only
def test_readers_never_see_half_an_entry(folder):
    versions = [bytes([number]) * 200_000 for number in range(4)]
    cache.write(KEY, versions[0])

    def write_then_read(turn):
        cache.write(KEY, versions[turn % 4])
        return cache.read(KEY) in versions

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write_then_read, range(200)))
    assert os.listdir(folder) == [KEY]


def overfill_the_disk():
    import resource

    cache.write(KEY, CODE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    cache.write(KEY, bytes(100_000))


@posix_only
def test_a_write_that_fails_halfway_changes_nothing(folder):
    run_isolated(overfill_the_disk)
    assert (os.listdir(folder), cache.read(KEY)) == ([KEY], CODE)


def test_the_oldest_entries_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 8)
    others = [folder / ("f" * 64), folder / "notes.txt"]
    others[0].mkdir(parents=True)
    others[1].touch()
    for path in others:
        os.utime(path, (0, 0))
    keys = [f"{number:064x}" for number in range(20, 0, -1)]
    for age, key in enumerate(keys, 1):
        cache.write(key, CODE)
        os.utime(folder / key, (age, age))
    assert [key for key in keys if cache.read(key)] == keys[-6:]
    assert all(path.exists() for path in others)


def test_describe_counts_the_kernels(folder):
    assert cache.describe() == f"{folder} (0 kernels, 0.0 MB)"
    for key in (KEY, "b" * 64):
        cache.write(key, bytes(100_000))
    assert cache.describe() == f"{folder} (2 kernels, 0.2 MB)"


def test_a_file_in_the_folders_place(folder):
    folder.parent.touch()
    kernel = Kernel()
    kernel.load_afresh()
    kernel.load_afresh()
    assert kernel.compilations == 2
    assert "not writable" in cache.describe()


@posix_only
def test_a_user_with_no_home(tmp_path, monkeypatch):
    def unknown(user):
        raise KeyError(user)

    for name in ("ANYATTN_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    monkeypatch.chdir(tmp_path)
    assert loader.load(Snippet(lambda *_: None), host_target(), "snippet")
    assert "no home folder" in cache.describe()
    assert not os.listdir(tmp_path)


def attend_as_an_ordinary_user():
    """Root ignores permissions, so it gives up its rights once everything is imported."""
    Kernel().load_afresh()
    inputs = random_qkv(1, 9)
    assert_matches_reference(*inputs, backend="reference")
    del os.environ["ANYATTN_CACHE_DIR"]
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    assert_matches_reference(*inputs)
    print(cache.describe())


@posix_only
@pytest.mark.parametrize("home", [".", "missing"])
def test_a_home_that_cannot_be_written(home):
    with tempfile.TemporaryDirectory() as read_only:
        os.chmod(read_only, 0o555)
        place = Path(read_only, home)
        state = run_isolated(attend_as_an_ordinary_user, HOME=place, XDG_CACHE_HOME="")
        assert not os.listdir(read_only)
    assert state.startswith(str(place))
    assert "not writable" in state
