"""What the charts share: the files that they read, their look and how they are saved."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from anyattn._core.errors import InputError, UnsupportedError
from anyattn._core.whole_files import check_writable, whole_file
from anyattn.workbench._bench.files.results import Result, read_results
from anyattn.workbench._bench.files.sheets import Path, path_text
from anyattn.workbench._bench.values import one_or_many

# Okabe and Ito's, which readers of any colour vision can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#000000")

_FORMATS = ("png", "svg")
_STYLE = {
    # Names and tags are text, even with a dollar sign.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.hashsalt": "anyattn",
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E4E4E4",
    "legend.frameon": False,
}


def read_inputs(files: Path | Iterable[Path], output: Path) -> dict[str, list[Result]]:
    """Each file's rows, once it is known that the picture can be drawn and written."""
    paths = [path_text("a results file", file) for file in one_or_many(files)]
    target = path_text("output", output)
    if not paths:
        raise InputError("give at least one results file")
    if _format_of(target) not in _FORMATS:
        raise InputError(f"the picture's name must end in .png or .svg, got {target}")
    for path in paths:
        check_writable(target, path)
    if not find_spec("matplotlib"):
        raise UnsupportedError("drawing needs matplotlib: pip install 'anyattn[plot]'")
    return {path: read_results(path) for path in paths}


@contextmanager
def picture(output: Path, width: float, height: float) -> Iterator[Any]:
    """Axes to draw on, saved whole afterwards. No window opens and no global setting changes."""
    import matplotlib
    from matplotlib.figure import Figure

    path = os.fspath(output)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), dpi=150, layout="constrained")
        yield figure.add_subplot()
        metadata = {"Date": None} if _format_of(path) == "svg" else None
        with whole_file(path) as file:
            figure.savefig(file, format=_format_of(path), metadata=metadata)


def label(text: str, most: int = 48) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-most // 2 + 1 :]}"


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()
