"""A few backward passes that between them use every option, dtype and operator's derivative."""

import pytest
from gpu_runs import all_rules
from training.oracle import assert_gradients, learned, qkv, torch
from training.test_functions import OPERATIONS
from training.test_learned_tables import compare, every_kind, tables_for

import anyattn
from anyattn._backends.dispatch import BACKENDS
from anyattn._core import dtypes

pytestmark = pytest.mark.every_case

BATCH, HEADS, QUERIES, KEYS = 2, 4, 21, 70
TRAINED = [name for name, it in all_rules().items() if not it.refuses("gradients")]
NOT_IN_TRAINING = {"out", "validate", "kv_indices"}


@pytest.fixture(params=TRAINED)
def backend(request):
    torch.manual_seed(0)
    return request.param


def every_option(dtype):
    return {
        "scale": 0.45,
        "causal": True,
        "window": (30, 2),
        "q_offset": [40, 24],
        "kv_lengths": [KEYS, 45],
        "q_lengths": [QUERIES, 13],
        "mask": learned(BATCH, 1, QUERIES, KEYS, dtype=dtype, hidden=0.3),
        "bias": learned(HEADS, QUERIES, KEYS, dtype=dtype),
        "sinks": learned(HEADS, dtype=dtype),
        "softcap": 2.5,
        "alibi_slopes": torch.rand(HEADS) / 20,
        "score_mod": lambda s, b, h, i, j, *, q_pos: (
            s + (s + h).sin() / 2 - (i + j + b + q_pos) % 3
        ),
        "mask_mod": lambda b, h, i, j: (i + 2 * j + 3 * h + b) % 5 != 0,
        "q_scale": 0.75,
        "k_scale": -1.5,
        "v_scale": 2.0,
        "dropout_p": 0.25,
        "seed": 2**63 + 5,
        "out_dtype": dtype,
        "return_lse": True,
        "tiles": anyattn.Tiles(16, 16),
    }


def test_every_option_of_the_package_is_used():
    used = {*every_option(torch.float32), "layout", "backend"}
    assert used | NOT_IN_TRAINING == set(anyattn.attention.__kwdefaults__)


@pytest.mark.parametrize(("layout", "dtype"), [("bshd", "float32"), ("varlen", "float16")])
def test_every_option(backend, layout, dtype):
    dtype = getattr(torch, dtype)
    tensors = qkv(QUERIES, KEYS, batch=BATCH, heads=HEADS, kv_heads=2, dtype=dtype)
    options = every_option(dtype) | {"backend": backend}
    if layout == "varlen":
        tensors = [x.transpose(1, 2).flatten(0, 1) for x in tensors]
        options |= {"cu_seqlens_q": [0, QUERIES, 2 * QUERIES], "cu_seqlens_k": [0, KEYS, 2 * KEYS]}
    else:
        tensors, options["layout"] = [x.transpose(1, 2) for x in tensors], layout
    assert_gradients(*tensors, **options, slack=2)


@pytest.mark.parametrize("dtype", [it.name for it in dtypes.FLOATING if it != dtypes.FLOAT64])
def test_every_dtype(backend, dtype):
    tensors = qkv(QUERIES, KEYS, heads=2, kv_heads=1, size=16, dtype=getattr(torch, dtype))
    assert_gradients(*tensors, causal=True, backend=backend)


def test_every_learned_table(backend):
    """One table stays on the host."""

    def call_of(q, k, v, slopes, relative, *tables):
        device = "cpu" if q.dtype == torch.float64 else BACKENDS[backend].array_device()
        score_mod = every_kind(relative, *(table.to(device) for table in tables))
        options = {"score_mod": score_mod, "alibi_slopes": slopes / 64}
        return {"q": q, "k": k, "v": v, "causal": True, **options}

    tensors = qkv(QUERIES, KEYS, batch=BATCH, heads=HEADS, kv_heads=2)
    tables = learned(HEADS), *tables_for(BATCH, HEADS, QUERIES, KEYS)
    compare(backend, [*tensors, *tables], call_of, slack=4)


def test_every_derivative(backend):
    """Each head has its own operations, so that one kernel serves them all."""

    def score_mod(score, b, h, q_idx, kv_idx):
        chosen = score
        for head, operations in enumerate(OPERATIONS.values()):
            chosen = torch.where(h == head, operations(score), chosen)
        return chosen

    tensors = qkv(5, 30, heads=len(OPERATIONS))
    assert_gradients(*tensors, score_mod=score_mod, backend=backend, slack=4)
