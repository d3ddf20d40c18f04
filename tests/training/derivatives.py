"""Checks a call's tangents and second derivatives against PyTorch's of the dense oracle."""

from optional import require
from training.oracle import TOLERANCES, assert_near, exact_attention, exact_varlen

import anyattn

torch = require("torch")
func = torch.func

_WITHOUT_MEANING = ("backend", "tiles", "out_dtype")


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def tensors(queries, keys, *, batch=2, heads=4, kv_heads=2, size=8, value_size=8, **dtype):
    return {
        "q": normal(batch, heads, queries, size, **dtype),
        "k": normal(batch, kv_heads, keys, size, **dtype),
        "v": normal(batch, kv_heads, keys, value_size, **dtype),
    }


def ours(**call):
    function = anyattn.varlen_attention if "cu_seqlens_q" in call else anyattn.attention
    return function(**call, return_lse=True)


def exact(**call):
    call = {name: x for name, x in call.items() if name not in _WITHOUT_MEANING}
    return (exact_varlen if "cu_seqlens_q" in call else exact_attention)(**call)


def function_of(attend, options):
    """`options` may be a function that takes a `table`. An empty row's lse becomes 0."""

    def results(leaves):
        leaves = dict(leaves)
        more = options(leaves.pop("table")) if callable(options) else options
        out, lse = attend(**leaves, **more)
        return out, torch.where(lse.isfinite(), lse, 0)

    return results


def loss_of(results):
    return sum(x.sin().sum() for x in results)


def tangents(f, x, t):
    return func.jvp(f, (x,), (t,))


def gradient_of(f):
    return func.grad(lambda x: loss_of(f(x)))


def forward_over_reverse(f, x, t):
    return func.jvp(gradient_of(f), (x,), (t,))[1]


def reverse_over_reverse(f, x, t):
    """A gradient penalty, by `torch.autograd`."""
    leaves = {name: it.detach().requires_grad_() for name, it in x.items()}
    gradients = torch.autograd.grad(loss_of(f(leaves)), [*leaves.values()], create_graph=True)
    return torch.autograd.grad(sum(it.square().sum() for it in gradients), [*leaves.values()])


def reverse_over_forward(f, x, t):
    return func.grad(lambda x, t: sum(map(loss_of, tangents(f, x, t))), (0, 1))(x, t)


def forward_over_forward(f, x, t):
    return func.jvp(lambda x: tangents(f, x, {n: it.cos() for n, it in x.items()})[1], (x,), (t,))[
        1
    ]


def assert_derivative(how, leaves, options, slack=4):
    """`how` takes a function, its arguments, and a tangent for each."""
    directions = {name: normal(*x.shape, dtype=x.dtype) for name, x in leaves.items()}
    wide = ({name: x.double() for name, x in each.items()} for each in (leaves, directions))
    found = flat(how(function_of(ours, options), leaves, directions))
    expected = flat(how(function_of(exact, options), *wide))
    tolerance = slack * max(TOLERANCES[x.dtype] for x in leaves.values())
    for number, pair in enumerate(zip(found, expected, strict=True)):
        assert_near(f"result {number}", *pair, tolerance, floor=1)


def flat(tree):
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in flat(part)]
