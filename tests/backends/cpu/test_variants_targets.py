"""Every option at once, with other processors' vector widths and register tiles."""

import numpy as np
import pytest
from ragged import Ragged
from support import normal, random_mask, random_stored
from targets import runnable, use_target

import anyattn


def loaded_batch():
    q, q_scale = random_stored((3, 4, 53, 20), "float8_e5m2", (3, 4, 53, 1))
    k, k_scale = random_stored((3, 2, 600, 20), "int8", (3, 2, 600, 1), 1)
    v, v_scale = random_stored((3, 2, 600, 35), "float8_e4m3fn", (3, 2, 600, 1), 2)
    document, relative = anyattn.table(np.arange(600) // 250), anyattn.table(normal((4, 9)))
    options = {
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "softcap": 4.0,
        "alibi_slopes": np.abs(normal(4)) / 100,
        "bias": random_mask((53, 600), "float32"),
        "sinks": normal(4),
        "score_mod": lambda s, b, h, i, j: np.sin(s) + relative[h, (i - j + b) // 3 % 9],
        "mask_mod": lambda b, h, i, j: (document[i * 11] == document[j]) | (j + h > 590),
        "causal": True,
        "return_lse": True,
    }
    return Ragged(q, k, v, [1, 53, 1], [600, 555, 17], options)


@pytest.mark.parametrize("target", ["plain", "avx2", "avx512", "neon"])
def test_both_kernels_over_pages(target):
    with use_target(runnable(target)):
        for page_size in (7, 16):
            loaded_batch().check_paged(page_size, packed_q=True)
