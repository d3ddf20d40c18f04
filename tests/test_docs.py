"""Runs the Python examples of each page from top to bottom, as a reader would, and checks links."""

import importlib.util
import os
import re
import runpy
from pathlib import Path

import processes
import pytest
from optional import require
from recording import records_file  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
)
EXAMPLE = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

# What a page needs without importing it by name.
EXTRAS = {"benchmark": "matplotlib", "gpu": "triton", "iree": "iree.compiler", "webgpu": "wgpu"}

# What torchrun gives a single rank. Port 0 is any free one.
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def script_of(page):
    """The examples, each on the lines that it has in the page, so that a traceback finds it."""
    text, script = read(page), ""
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


def run_examples():
    runpy.run_path("examples.py", run_name="__main__")


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(read(page))])
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    script = script_of(page)
    assert re.search(r"^\s*assert ", script, re.MULTILINE), "the examples must check a result"
    imported = set(re.findall(r"^(?:import|from) (\w+)", script, re.MULTILINE))
    for module in imported - {"max"}:
        require(module)
    if extra := EXTRAS.get(Path(page).stem):
        require(extra)
    if 'device="cuda"' in script:
        request.getfixturevalue("gpu")

    (tmp_path / "examples.py").write_text(script, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    if "max" not in imported:
        run_examples()
    elif os.environ.get("CI") or importlib.util.find_spec("max"):
        # MAX reads its settings as it is imported, and keeps threads of its own.
        processes.run_isolated(
            run_examples,
            MODULAR_TELEMETRY_ENABLED="false",
            MODULAR_CRASH_REPORTING_ENABLED="false",
            MODULAR_CACHE_DIR=tmp_path,
            TMPDIR=tmp_path,
        )
    else:
        pytest.skip("MAX is not installed")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if "/" not in page])
def test_every_link_leads_somewhere(page):
    """The site's strict build checks the pages under docs/."""
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = ROOT / (path or page)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_file_that_a_page_names_exists():
    """A name may leave out the first folders of its path."""
    files = [
        path.as_posix()
        for top in ("src", "tests", "examples")
        for path in (ROOT / top).rglob("*.py")
    ]
    names = {name for page in PAGES for name in re.findall(r"[` ]([\w/]+\.py)\b", read(page))}
    missing = {name for name in names if not any(file.endswith(f"/{name}") for file in files)}
    assert missing == {"script.py"}  # The reader's own.


def test_the_site_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md$", read("mkdocs.yml"), re.MULTILINE)
    assert sorted(f"docs/{page}" for page in listed) == [page for page in PAGES if "/" in page]
