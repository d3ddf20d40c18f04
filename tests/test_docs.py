"""Runs each recipe after the page's first block, and with nothing from the other recipes."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


def blocks():
    """Each block's code under its heading, padded so that a traceback gives the page's line."""
    text = PAGE.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        before = text[: block.start(1)]
        heading = ["set-up", *re.findall(r"^##+ (.*)", before, re.MULTILINE)][-1]
        yield heading, "\n" * before.count("\n") + block[1]


(_, SET_UP), *RECIPES = blocks()


@pytest.mark.parametrize("code", [pytest.param(code, id=heading) for heading, code in RECIPES])
def test_recipe(code):
    assert re.search(r"^\s*assert ", code, re.MULTILINE), "a recipe must check its result"
    names = {}
    for source in (SET_UP, code):
        exec(compile(source, str(PAGE), "exec"), names)
