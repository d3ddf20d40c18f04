from typing import NamedTuple

import numpy as np
import pytest

from anyattn._cli import main
from anyattn.workbench._bench import timing


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    def row(self, label):
        (line,) = [line for line in self.out.splitlines() if line[:16].strip() == label]
        return line[16:].lstrip()


@pytest.fixture(autouse=True)
def short_turns_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.001)
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return Finished(main(arguments), *capsys.readouterr())

    return run


@pytest.fixture
def refusal(command):
    """The one line of a command that must be refused."""

    def run(*arguments):
        status, out, err = command(*arguments)
        assert (status, out) == (2, "")
        assert err.startswith("anyattn: ") and err.count("\n") == 1
        return err

    return run


@pytest.fixture
def result_of(command):
    """What `anyattn run` writes for a file."""

    def run(*arguments):
        status, _, err = command("run", *arguments, "-o", "out.npy")
        assert (status, err) == (0, "")
        return np.load("out.npy")

    return run


@pytest.fixture
def qkv():
    """Two entries, four heads over two, five queries and seven keys."""
    random = np.random.default_rng(1)
    shapes = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
