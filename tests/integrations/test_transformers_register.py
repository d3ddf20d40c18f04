import subprocess
import sys

import pytest
from optional import require

from anyattn.integrations.transformers import register


def test_importing_loads_no_framework():
    code = (
        "import sys, anyattn.integrations.transformers\n"
        "sys.exit(len({'torch', 'transformers'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("missing", ["torch", "transformers"])
def test_says_what_to_install(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=r"anyattn\[transformers\]"):
        register()


def test_registering_again_changes_nothing():
    require("torch")
    transformers = require("transformers")

    def registered():
        register()
        return dict(transformers.AttentionInterface()), dict(transformers.AttentionMaskInterface())

    first = registered()
    assert all("anyattn" in functions for functions in first)
    assert registered() == first
