"""What the bits of a gradient must not depend on."""

import pytest
from training.oracle import assert_same, gradients, learned, qkv, torch

import anyattn

CALLS = {
    "one head": lambda: (qkv(900, 900), {}),
    "one causal head": lambda: (qkv(900, 900), {"causal": True}),
    "few queries": lambda: (qkv(3, 5000), {}),
    "few keys": lambda: (qkv(5000, 3), {}),
    "grouped window": lambda: (qkv(300, 400, batch=2, heads=6, kv_heads=2), {"window": (99, 0)}),
    "dropout": lambda: (qkv(500, 500, heads=3), {"dropout_p": 0.2, "seed": 3}),
    "shared bias": lambda: (qkv(300, 400, batch=3, heads=2), {"bias": learned(300, 400)}),
    "bias for each key": lambda: (qkv(300, 400, batch=3, heads=2), {"bias": learned(400)}),
    "bias for each query": lambda: (qkv(300, 400, batch=3, heads=2), {"bias": learned(300, 1)}),
    "sinks": lambda: (qkv(300, 400, batch=3, heads=2), {"sinks": learned(2)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_run_and_thread_count(name):
    tensors, options = CALLS[name]()
    call = dict(zip("qkv", tensors, strict=True), **options, return_lse=True)
    anyattn.set_num_threads(1)
    expected = gradients(anyattn.attention(**call), call)
    for threads in (1, 2, 3, 8, 8):
        anyattn.set_num_threads(threads)
        assert_same(gradients(anyattn.attention(**call), call), expected)


def test_other_batch_entries_and_heads():
    q, k, v = qkv(400, 400, batch=3, heads=4, kv_heads=2)
    upstream = torch.randn_like(q)
    whole = {"q": q, "k": k, "v": v}
    part = {"q": q[1:2, 2:], "k": k[1:2, 1:], "v": v[1:2, 1:]}
    beside = gradients(anyattn.attention(**whole, causal=True), whole, [upstream])
    alone = gradients(anyattn.attention(**part, causal=True), part, [upstream[1:2, 2:]])
    assert_same(alone, {name: x[1:2, x.shape[1] // 2 :] for name, x in beside.items()})


def test_going_back_twice():
    q, k, v = qkv(50, 70)
    loss = anyattn.attention(q, k, v).square().sum()
    first, second = (torch.autograd.grad(loss, (q, k, v), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
