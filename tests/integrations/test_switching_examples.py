import re
from pathlib import Path

import pytest
from optional import require

PAGES = Path(__file__).parents[2] / "docs" / "switching"


@pytest.mark.parametrize(
    ("page", "library"), [("pytorch", "torch"), ("flash-attn", "torch"), ("onnx", "onnx")]
)
def test_the_examples_run(page, library):
    require(library)
    text = (PAGES / f"{page}.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert "\nassert " in code
    exec(code, {})
