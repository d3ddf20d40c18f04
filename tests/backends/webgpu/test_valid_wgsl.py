"""The kernels are standard WGSL. Tint also sees each kernel that the shared suites run."""

import numpy as np
import pytest
import tint
from optional import require
from support import random_qkv

from anyattn import Tiles
from anyattn._api import prepare
from anyattn._backends import webgpu

EVERY_PART = {
    "mask": np.ones(8, bool),
    "bias": np.zeros(8, np.float16),
    "sinks": np.zeros(1, np.float32),
    "softcap": 5.0,
    "k_scale": 2.0,
    "v_scale": 2.0,
    "dropout_p": 0.5,
    "seed": 1,
    "mask_mod": lambda b, h, i, j: i != j,
    "return_lse": True,
}


def sources(target, queries, options):
    call = prepare(*random_qkv(queries, 8, dtype="float16"), backend="reference", **options)
    return webgpu.inspect(call.problem, Tiles(), target).code.values()


@pytest.mark.parametrize("target", ["baseline", "laptop"])
@pytest.mark.parametrize("queries", [4, 100])
@pytest.mark.parametrize("options", [{}, EVERY_PART], ids=["plain", "every part"])
def test_tint_accepts(target, queries, options):
    for source in sources(target, queries, options):
        tint.validate(source)


def test_tint_refuses_barriers_in_a_loop_over_a_private_variable():
    source, _ = sources("baseline", 100, {})
    with pytest.raises(require("wgpudawn").GPUValidationError, match="uniform control flow"):
        tint.validate(source.replace("tile < keys.stop", "tile < key_stop"))
