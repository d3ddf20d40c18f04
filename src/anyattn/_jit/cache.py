"""Compiled kernels on disk. The cache is disposable, and no fault in it may fail a call.

An entry is a SHA-256 digest of its key and code, followed by the code.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from anyattn._jit.compiler import Program
from anyattn._jit.target import Target

MAX_ENTRIES = 4096
_DIGEST_SIZE = 32


def _source_digest(package: Path) -> str:
    """Covers the whole package, so that no change to a generator can leave a stale kernel."""
    # An editor's lock file, such as `.#cache.py`, is a link to nowhere.
    paths = sorted(path for path in package.rglob("*.py") if not path.name.startswith("."))
    with suppress(OSError):
        if paths:
            return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
    # Frozen, zipped or unreadable: nothing shows that an entry is current, so none matches.
    return os.urandom(16).hex()


# Taken at import: after an upgrade, a running process must not file old code under new keys.
_SOURCE_DIGEST = _source_digest(Path(__file__).parent.parent)


def folder() -> Path:
    """Raises `FileNotFoundError` for a user who has no home and chose no other place."""
    chosen = os.environ.get("ANYATTN_CACHE_DIR")
    # With no home, some releases of platformdirs raise and others leave "~" in the path.
    with suppress(RuntimeError):
        root = chosen or platformdirs.user_cache_dir("anyattn", False)
        return Path(root, "kernels").expanduser()
    raise FileNotFoundError(errno.ENOENT, "no home folder, so set ANYATTN_CACHE_DIR to a full path")


def key_of(program: Program, target: Target) -> str:
    versions = (llvmlite.__version__, llvm.llvm_version_info, _SOURCE_DIGEST)
    return hashlib.sha256(repr((program, target, versions)).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """The code under `key`, unless it is absent, damaged, or could be someone else's."""
    try:
        with open(folder() / key, "rb", opener=_open_without_waiting) as file:
            if not _is_private_file(os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    code = entry[_DIGEST_SIZE:]
    return code if entry[:_DIGEST_SIZE] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError):
        directory = folder()
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=directory, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            with suppress(OSError):
                (directory / key).rmdir()  # A file cannot replace a folder.
            os.replace(partial, directory / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        _drop_oldest(directory)


def describe() -> str:
    """The folder and its state, in one line."""
    try:
        directory = folder()
    except OSError as error:
        return f"none ({error.strerror})"
    try:
        sizes = [path.stat().st_size for path in _entries(directory)]
        nearest = next(path for path in (directory, *directory.parents) if path.exists())
    except OSError as error:
        return f"{directory} (unusable: {error.strerror}; each process compiles its own kernels)"
    state = f"{len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        state += "; not writable, so new kernels are kept in memory only"
    return f"{directory} ({state})"


def _entries(directory: Path) -> list[Path]:
    """Only files that are named like keys: the user may keep others in a chosen folder."""
    return [path for path in directory.glob("[0-9a-f]" * 64) if path.is_file()]


def _drop_oldest(directory: Path) -> None:
    if len(os.listdir(directory)) > MAX_ENTRIES:
        by_age = sorted(_entries(directory), key=lambda path: path.stat().st_mtime)
        for path in by_age[: -(MAX_ENTRIES * 3 // 4)]:
            path.unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_private_file(status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode):
        return False
    if not hasattr(os, "geteuid"):  # Windows: the profile's access list protects the folder.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
