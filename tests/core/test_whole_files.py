"""A folder's files are written together or not at all."""

import errno
import os

import pytest

from anyattn import InputError
from anyattn._core.whole_files import check_writable_folder, whole_files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def full_at_the_second_file(monkeypatch):
    room = [1]

    def fsync(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)


def test_makes_the_folder_and_leaves_other_files_alone(tmp_path):
    folder = tmp_path / "new" / "deeper"
    whole_files(folder, {"a": b"1", "b": b"2"})
    whole_files(str(folder), {"b": b"3", "c": b""})
    assert contents(folder) == {"a": b"1", "b": b"3", "c": b""}


def test_a_full_disk_keeps_every_old_file(tmp_path, full_at_the_second_file):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(InputError, match=r"cannot write .*b: No space"):
        whole_files(tmp_path, {"a": b"1", "b": b"2"})
    assert contents(tmp_path) == {"a": b"old"}


def test_a_failure_leaves_no_new_folder(tmp_path, full_at_the_second_file):
    with pytest.raises(InputError, match="No space"):
        whole_files(tmp_path / "new" / "deeper", {"a": b"1", "b": b"2"})
    assert not list(tmp_path.iterdir())


def test_one_name_that_cannot_be_written_stops_all(tmp_path):
    (tmp_path / "b").mkdir()
    with pytest.raises(InputError, match="names a folder"):
        whole_files(tmp_path, {"a": b"1", "b": b"2", "c": b"3"})
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["file", "file/below", "", "x" * 5000], ids=lambda name: name[:10])
def test_a_bad_folder_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(b"kept")
    with pytest.raises(InputError, match="cannot write"):
        check_writable_folder(name)
    with pytest.raises(InputError, match="cannot write"):
        whole_files(name, {"a": b"1"})
    assert contents(tmp_path) == {"file": b"kept"}


def test_checking_a_folder_does_not_make_it(tmp_path):
    check_writable_folder(tmp_path / "new" / "deeper")
    assert not list(tmp_path.iterdir())
