"""Compiled kernels on disk. The cache is disposable, and no fault in it may fail a call.

An entry is a SHA-256 digest of its key and code, followed by the code.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from anyattn.codegen.compiler import Program
from anyattn.codegen.target import Target

MAX_ENTRIES = 4096
_DIGEST_SIZE = 32
_PACKAGE = Path(__file__).parent.parent


def folder() -> Path:
    chosen = os.environ.get("ANYATTN_CACHE_DIR")
    root = os.path.expanduser(chosen) if chosen else platformdirs.user_cache_dir("anyattn", False)
    return Path(root, "kernels")


def key_of(program: Program, target: Target) -> str:
    versions = (llvmlite.__version__, llvm.llvm_version_info, _source_digest())
    return hashlib.sha256(repr((program, target, versions)).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """The code under `key`, unless it is absent, damaged, or could be someone else's."""
    path = folder() / key
    try:
        with open(path, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    code = entry[_DIGEST_SIZE:]
    return code if entry[:_DIGEST_SIZE] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    directory = folder()
    with suppress(OSError):
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=directory, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(partial, directory / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        _drop_oldest(directory)


def describe() -> str:
    """The folder and its state, in one line."""
    directory = folder()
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
    return list(directory.glob("[0-9a-f]" * 64))


def _drop_oldest(directory: Path) -> None:
    if len(os.listdir(directory)) > MAX_ENTRIES:
        by_age = sorted(_entries(directory), key=lambda path: path.stat().st_mtime)
        for path in by_age[: -(MAX_ENTRIES * 3 // 4)]:
            path.unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows: the profile's access list protects the folder.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _source_digest() -> str:
    """Covers the whole package, so that no change to a generator can leave a stale kernel."""
    sources = sorted(_PACKAGE.rglob("*.py"))
    if not sources:  # Frozen or zipped: nothing shows that an entry is current, so none matches.
        return os.urandom(16).hex()
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
