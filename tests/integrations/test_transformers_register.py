import subprocess
import sys

import pytest
from optional import require

import anyattn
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


def test_rows_that_see_no_key_are_sdpas():
    from integrations.tiny_models import TOKENS, real_tokens, tiny, torch

    anyattn.integrations.transformers.register()
    for padding in ("left", "right"):
        with torch.no_grad():
            ours, sdpa = (
                tiny("mistral", using=using)(TOKENS, real_tokens(padding)).logits
                for using in ("anyattn", "sdpa")
            )
        torch.testing.assert_close(ours, sdpa, atol=1e-4, rtol=0)
