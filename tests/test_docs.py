"""Runs each recipe after the page's first block, and with nothing from the other recipes."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


def blocks(page):
    """Each block's code under its heading, padded so that a traceback gives the page's line."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        before = text[: block.start(1)]
        heading = ["set-up", *re.findall(r"^##+ (.*)", before, re.MULTILINE)][-1]
        yield heading, "\n" * before.count("\n") + block[1]


(_, SET_UP), *RECIPES = blocks(PAGE)


@pytest.mark.parametrize("code", [pytest.param(code, id=heading) for heading, code in RECIPES])
def test_recipe(code):
    assert re.search(r"^\s*assert ", code, re.MULTILINE), "a recipe must check its result"
    names = {}
    for source in (SET_UP, code):
        exec(compile(source, str(PAGE), "exec"), names)


def test_the_readme_example(capsys):
    readme = PAGE.parents[1] / "README.md"
    ((_, code),) = blocks(readme)
    exec(compile(code, str(readme), "exec"), {})
    assert "prefill" in capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (PAGE.parents[1] / "README.md", *PAGE.parent.rglob("*.md")):
        prose = re.sub(
            r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL
        )
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
