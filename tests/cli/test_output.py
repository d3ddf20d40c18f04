import errno
import os
from pathlib import Path

import numpy as np
import pytest

import anyattn

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")


@pytest.fixture(autouse=True)
def inputs(short_turns_in_an_empty_folder, qkv):
    np.savez("in.npz", **qkv)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent/out.npy", "does not exist"),
        (".", "folder"),
        ("new/", "folder"),
        ("", "folder"),
        ("./in.npz", "the input file"),
        ("out.safetensors", ".npy"),
        ("in.npz/out.npy", "cannot write"),
        ("x" * 300 + ".npy", "cannot write"),
    ],
)
def test_a_bad_path_is_refused_before_computing(refusal, monkeypatch, path, cause):
    monkeypatch.setattr(anyattn, "attention", lambda *_, **__: pytest.fail("it computed"))
    assert cause in refusal("run", "in.npz", "-o", path)
    assert os.listdir() == ["in.npz"]


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_the_input_is_refused(refusal, link):
    link("in.npz", "out.npy")
    assert "the input file" in refusal("run", "in.npz", "-o", "out.npy")


@posix_only
def test_a_special_file_is_not_replaced(refusal):
    os.mkfifo("out.npy")
    assert "not a regular file" in refusal("run", "in.npz", "-o", "out.npy")


@posix_only
def test_replacing_keeps_links_and_permissions(result_of):
    Path("real.npy").touch(mode=0o600)
    os.symlink("real.npy", "out.npy")
    assert result_of("in.npz").shape == (2, 4, 5, 8)
    assert Path("out.npy").is_symlink()
    assert Path("real.npy").stat().st_mode & 0o777 == 0o600


def test_the_name_is_used_as_given(command):
    assert command("run", "in.npz", "-o", "result").status == 0
    assert sorted(os.listdir()) == ["in.npz", "result"]


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_write_cut_short_leaves_the_old_file(command, monkeypatch, error, status):
    def half_a_save(file, *_, **__):
        file.write(b"\x93NUMPY")
        raise error

    Path("out.npy").write_bytes(b"old")
    monkeypatch.setattr(np, "save", half_a_save)
    assert command("run", "in.npz", "-o", "out.npy").status == status
    assert Path("out.npy").read_bytes() == b"old"
    assert sorted(os.listdir()) == ["in.npz", "out.npy"]
