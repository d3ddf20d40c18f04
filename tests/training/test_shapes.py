"""Gradients around the tile sizes, and for every dtype, rank, layout and stride."""

import pytest
from support import FLOATING
from training.oracle import assert_same, gradients, learned, qkv, torch

import anyattn

ROWS = [1, 2, 7, 8, 9, 15, 16, 17, 23, 24, 25, 47, 48, 49, 95, 96, 97, 191, 192, 193, 385]
KEYS = [1, 2, 3, 5, 63, 64, 65, 127, 128, 129, 256, 257]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", ROWS)
def test_queries(check, queries, causal):
    check(*qkv(queries, 70), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", KEYS)
def test_keys(check, keys, causal):
    check(*qkv(29, keys), causal=causal, return_lse=False)


@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0), (2, 2, 0, 0)], ids=str)
def test_empty_inputs_give_zero_gradients(check, shape):
    batch, heads, queries, keys = shape
    computed = check(*qkv(queries, keys, batch=batch, heads=heads))
    assert not any(gradient.any() for gradient in computed.values())


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (4, 2), (9, 3), (7, 1)])
@pytest.mark.parametrize("queries", [1, 5, 67])
def test_grouped_heads(check, heads, kv_heads, queries):
    check(*qkv(queries, 131, batch=2, heads=heads, kv_heads=kv_heads), causal=True)


@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (5, 19), (40, 3), (64, 64), (129, 72)])
def test_head_sizes(check, size, value_size):
    for queries, keys in [(3, 9), (101, 133)]:
        check(*qkv(queries, keys, heads=2, size=size, value_size=value_size), causal=True)


@pytest.mark.parametrize("dtype", FLOATING)
def test_dtypes(check, dtype):
    for queries, keys in [(3, 9), (101, 133)]:
        check(*qkv(queries, keys, heads=2, kv_heads=1, dtype=getattr(torch, dtype)), causal=True)


def test_mixed_dtypes(check):
    q, k, v = qkv(50, 70)
    k, v = (x.detach().to(t).requires_grad_() for x, t in ((k, torch.bfloat16), (v, torch.half)))
    check(q, k, v, bias=learned(50, 70, dtype=torch.float64))


def test_another_result_dtype(check):
    check(*qkv(50, 70), out_dtype=torch.bfloat16)
    check(*qkv(50, 70, dtype=torch.bfloat16), out_dtype="float32")


@pytest.mark.parametrize(("queries", "keys"), [(6000, 40), (40, 6000)])
def test_long_sums_stay_accurate(check, queries, keys):
    check(*qkv(queries, keys))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_ranks_and_layouts(check, rank, layout):
    tensors = qkv(19, 70, batch=2, heads=4, kv_heads=2)
    tensors = [x.transpose(1, 2) if layout == "bshd" and rank > 2 else x for x in tensors]
    check(*(x[(0,) * (4 - rank)] for x in tensors), layout=layout, causal=True)


def test_views_of_one_projection(check):
    check(*learned(2, 37, 3, 4, 8).unbind(2), layout="bshd", causal=True)


def test_broadcast_and_strided_inputs(check):
    q = learned(2, 2, 8, 37).mT
    check(q, learned(1, 1, 70, 8).expand(2, 2, -1, -1), learned(2, 2, 70, 16)[..., ::2])


@pytest.mark.parametrize("form", ["broadcast", "transposed", "sliced"])
def test_strides_of_the_incoming_gradients(attend, form):
    call = dict(zip("qkv", qkv(37, 70, batch=2, heads=2), strict=True))

    def arranged(shape):
        if form == "broadcast":
            return torch.randn(()).expand(shape)
        if form == "transposed":
            return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
        return torch.randn(*shape[:-1], 2 * shape[-1])[..., 1::2]

    upstream = [arranged((2, 2, 37, 8)), arranged((2, 2, 37))]
    torch.testing.assert_close(
        gradients(attend(**call, return_lse=True), call, upstream),
        gradients(attend(**call, return_lse=True), call, [x.contiguous() for x in upstream]),
    )


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_input_alone(attend, name):
    call = dict(zip("qkv", qkv(19, 70), strict=True))
    alone = {other: x if other == name else x.detach() for other, x in call.items()}
    assert_same(gradients(attend(**alone), alone), {name: gradients(attend(**call), call)[name]})


@pytest.mark.parametrize("tiles", [(1, 1), (30, 7), (500, 200)], ids=str)
def test_tiles(check, tiles):
    check(*qkv(101, 133, heads=2, kv_heads=1), causal=True, tiles=anyattn.Tiles(*tiles))
