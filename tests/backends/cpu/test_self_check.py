"""An instruction that has only been emulated is tried before its first use."""

import warnings
from dataclasses import replace

import pytest
from backends.cpu.products import intel_amx
from numpy_gradients import assert_gradients
from support import assert_matches_reference, random_qkv

import anyattn
from anyattn._backends.cpu import mma, self_check
from anyattn._backends.cpu.register_tiles import AmxTile

INPUTS = random_qkv(45, 167, head_size=72, dtype="bfloat16")


@pytest.fixture
def offer(monkeypatch):
    """Makes the host one with AMX, whose record is unproven and has the given changes."""

    def change(**changes):
        record = replace(mma.AMX, **{"is_proven": False, "request_permission": None} | changes)
        monkeypatch.setattr(mma, "MMAS", (record, mma.FMA))

    with intel_amx() as target, warnings.catch_warnings():
        warnings.simplefilter("error")
        monkeypatch.setattr(self_check, "host_target", lambda: target)
        yield change


class ShortTile(AmxTile):
    def add_products(self, steps, *others):
        super().add_products(steps - 16, *others)


class BadInBackward(AmxTile):
    def add_products(self, steps, left, right, meanwhile=None):
        super().add_products(steps if meanwhile else 0, left, right)


def test_a_right_instruction_is_used_in_silence(offer):
    offer()
    assert anyattn.explain(*INPUTS).details["products"] == "AMX"
    assert_gradients(*INPUTS)


def test_a_wrong_one_steps_aside_with_one_warning(offer):
    offer(name="short", new_tile=ShortTile)
    with pytest.warns(RuntimeWarning, match="short kernel disagrees with its portable kernel"):
        assert_matches_reference(*INPUTS)
    assert "products" not in anyattn.explain(*INPUTS, causal=True).details


def test_training_checks_the_backward_kernel_too(offer):
    offer(name="forward only", new_tile=BadInBackward)
    with pytest.warns(RuntimeWarning, match="forward only kernel disagrees"):
        assert_gradients(*INPUTS)


@pytest.mark.parametrize("is_proven", [False, True])
def test_tiles_are_not_touched_without_the_permission_of_the_system(offer, is_proven):
    offer(request_permission=lambda: False, new_tile=None, is_proven=is_proven)
    assert "products" not in anyattn.explain(*INPUTS).details
