"""`register()` lasts for the rest of a process, so it gets one of its own."""

import importlib
import sys
import tempfile
from importlib import metadata

import processes
import pytest
from optional import require

import anyattn

torch = require("torch")


def test_another_flash_attn_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", sys)
    with pytest.raises(anyattn.UnsupportedError, match="flash_attn_interface is imported already"):
        anyattn.integrations.flash_attn.register()
    assert "flash_attn" not in sys.modules


def test_code_written_for_flash_attn_runs():
    require("transformers")
    processes.run_isolated(run_registered, "transformers", HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)


def run_registered(imported_before):
    if imported_before:
        importlib.import_module(imported_before)
        assert not sys.modules["transformers.utils"].is_flash_attn_2_available()
    for _ in range(2):
        anyattn.integrations.flash_attn.register()
    check_the_packages()
    with torch.no_grad():
        check_transformers()


def check_the_packages():
    import flash_attn.layers.rotary
    import flash_attn_interface
    from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward, flash_attn_func
    from flash_attn.ops.triton.rotary import apply_rotary

    assert flash_attn_func is anyattn.integrations.flash_attn.flash_attn_func
    assert flash_attn_interface is anyattn.integrations.flash_attn_interface
    assert flash_attn.layers.rotary.apply_rotary is apply_rotary
    assert metadata.version("flash-attn") == metadata.version("Flash_Attn") == "2.7.0"
    assert (flash_attn.__version__, metadata.version("flash-attn-3")) == ("2.7.0", "3.0.0")
    owners = metadata.packages_distributions()
    assert owners["flash_attn"] + owners["flash_attn_interface"] == ["flash_attn", "flash_attn_3"]
    for name in ("flash_attn", "flash_attn.bert_padding", "flash_attn_interface", "flash_attn_3"):
        assert importlib.util.find_spec(name)
    assert importlib.util.find_spec("flash_attn.cute") is None
    with pytest.raises(anyattn.UnsupportedError, match="_wrapped_flash_attn_forward is private"):
        _wrapped_flash_attn_forward()


def check_transformers():
    import transformers
    from integrations.tiny_models import TOKENS, forward, real_tokens, tiny

    def generate(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(TOKENS, attention_mask=real_tokens("left"), **options).logits

    assert transformers.utils.is_flash_attn_greater_or_equal("2.6")
    torch.nn.functional.scaled_dot_product_attention = None  # No work may go to PyTorch's.
    eager, real = tiny("mistral", using="eager"), real_tokens("right").bool()
    with tempfile.TemporaryDirectory() as folder:
        eager.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="flash_attention_2"
        )
    documents = [{"input_ids": row[kept].tolist()} for row, kept in zip(TOKENS, real, strict=True)]
    for using in ("flash_attention_2", "flash_attention_3"):
        loaded.set_attn_implementation(using)
        assert loaded.config._attn_implementation == using
        for run in (forward("none"), forward("left"), forward("right"), generate):
            torch.testing.assert_close(run(loaded), run(eager), atol=1e-4, rtol=0)
        for with_offsets in (False, True):
            collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
            packed = loaded(**collate(documents)).logits[0]
            torch.testing.assert_close(packed, forward("right")(eager), atol=1e-4, rtol=0)

    attend = transformers.AttentionInterface()["flash_attention_2"]
    with pytest.raises(anyattn.UnsupportedError, match="attention sinks"):
        attend(None, *torch.ones(3, 1, 2, 4, 8), None, s_aux=torch.ones(2))
