"""The operator's schema, which follows the option table and which saved programs rely on."""

from pathlib import Path

from processes import run_isolated
from training.oracle import assert_same, gradients, learned, qkv, torch

import anyattn
from anyattn._problem.options import OPTIONS, Arguments


def test_every_option_survives_the_journey():
    from anyattn._frameworks.torch import operands

    q, k, v = qkv(5, 9)
    values = {
        "scale": 0.5, "softcap": 3.0, "dropout_p": 0.1, "causal": True, "window": (2, None),
        "layout": "bshd", "return_lse": True, "validate": False, "out_dtype": torch.float16,
        "backend": "reference", "tiles": anyattn.Tiles(None, 16),
    }  # fmt: skip
    values |= {name: torch.zeros(1) for name in operands.TENSORS} | {"q": q, "k": k, "v": v}
    assert OPTIONS.keys() - values.keys() == {"score_mod", "mask_mod", "out"}
    flat = operands.flatten(operands.encode(operands.given_in(Arguments(**values))))
    assert operands.decode(operands.unflatten(flat)) == Arguments(**values)


def run_the_saved_program():
    """The file has a program from before `q_lengths`, with 32 operands."""
    import anyattn.integrations.torch

    program = torch.export.load(Path(__file__).with_name("exported.pt2")).module()
    x, lengths = learned(2, 2, 6, 8), torch.tensor([6, 4])
    expected = anyattn.attention(
        x, x, x, causal=True, window=(3, None), q_offset=0, kv_lengths=lengths, softcap=5.0,
        sinks=[0.5, -1.0], scale=0.3,
    )  # fmt: skip
    out = program(x, lengths)
    assert torch.equal(out, expected)
    assert_same(gradients(out, {"q": x}), gradients(expected, {"q": x}))


def test_a_saved_program_loads_and_trains_in_a_new_process():
    run_isolated(run_the_saved_program)
