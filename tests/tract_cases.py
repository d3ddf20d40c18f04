"""The shapes that tract tests its CUDA launcher on. Its scale is 1, and its dtype float16."""

import pytest

every_case_of_tract = pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "past", "queries", "size", "hiding"),
    [
        (1, 1, 1, 64, 1, 128, None),
        (1, 2, 1, 64, 1, 128, "mask"),
        (1, 2, 2, 0, 1, 64, None),
        (2, 4, 2, 123, 1, 64, None),
        (1, 2, 2, 0, 1, 64, "causal"),
        (1, 1, 1, 64, 64, 128, None),
        (2, 32, 4, 64, 64, 128, None),
        (1, 1, 1, 64, 64, 128, "mask"),
        (1, 1, 1, 64, 64, 128, "causal"),
    ],
)
