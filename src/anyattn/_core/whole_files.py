"""Writes files whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anyattn._core.errors import InputError


def check_writable(path: str, inputs: str | None = None) -> None:
    """Raises now, before any work is spent, what writing to `path` would raise later."""
    target = os.path.realpath(path)
    with _as_input_error(path):
        if not os.path.basename(path) or os.path.isdir(target):
            raise OSError("it names a folder, not a file")
        # Unlike `exists`, `stat` reports a name that is too long or a loop of links.
        with suppress(FileNotFoundError):
            os.stat(path)
            if inputs and os.path.exists(inputs) and os.path.samefile(inputs, path):
                raise OSError("it is the input file")
            if not os.path.isfile(target):
                raise OSError("it is not a regular file")
            if not os.access(target, os.W_OK):
                raise OSError("it is read-only")
        if not os.path.isdir(os.path.dirname(target)):
            raise OSError("its folder does not exist")
        tempfile.TemporaryFile(dir=os.path.dirname(target)).close()


@contextmanager
def whole_file(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is complete."""
    target = os.path.realpath(path)
    unfinished = os.path.join(os.path.dirname(target), f".anyattn-{uuid.uuid4().hex}.part")
    try:
        with _as_input_error(path):
            with open(unfinished, "xb") as file:
                with suppress(OSError):
                    shutil.copymode(target, unfinished)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, target)
    finally:
        with suppress(OSError):
            os.unlink(unfinished)


def whole_files(
    directory: str | os.PathLike[str], contents: Mapping[str, bytes], outdated: Iterable[str] = ()
) -> None:
    """Files of these names in a folder, which is made if need be and may hold others.

    None takes its place until all are on the disk, and the files named in `outdated` are gone.
    """
    with _folder(os.fspath(directory)), ExitStack() as unfinished:
        for name, content in contents.items():
            path = os.path.join(directory, name)
            check_writable(path)
            file = unfinished.enter_context(whole_file(path))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for name in sorted(set(outdated) - set(contents)):
            try:
                Path(directory, name).unlink(missing_ok=True)
            except OSError as error:
                raise InputError(
                    f"cannot remove the outdated {Path(directory, name)}: {error.strerror}"
                ) from None


def check_writable_folder(directory: str | os.PathLike[str]) -> None:
    """Raises now what `whole_files` would raise about the folder, and leaves nothing behind."""
    with _folder(os.fspath(directory), keep=False), _as_input_error(os.fspath(directory)):
        tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def _folder(path: str, *, keep: bool = True) -> Iterator[None]:
    """Makes a folder with its parents, and takes them away again after a failure."""
    with ExitStack() as undo:
        with _as_input_error(path or '""'):
            if not path or "\0" in path:
                raise OSError("it is not a folder's name")
            for folder in (*reversed(Path(path).parents), Path(path)):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    undo.callback(_remove_if_empty, folder)
            if not os.path.isdir(path):
                raise OSError("it is not a folder")
        yield
        if keep:
            undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _as_input_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
