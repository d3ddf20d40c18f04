"""The backward pass on NumPy arrays against float64, for where PyTorch cannot go."""

import numpy as np
from support import exact_attention, normal, real_values, relative_error

from anyattn._call import training
from anyattn._problem.options import Arguments

TOLERANCES = {"float64": 1e-12, "float32": 5e-6, "float16": 1e-3, "bfloat16": 8e-3}


def gradients(q, k, v, grad_out, **options):
    call = Arguments(q, k, v, **options)
    out, _, stats = training.forward(call)
    return training.backward(call, out=out, stats=stats, grad_out=grad_out)


def exact_gradients(q, k, v, grad_out, **options):
    """For options that only hide keys or add to the scores."""
    *heads, keys, _ = k.shape
    one_hot = np.broadcast_to(np.eye(keys), (*heads, keys, keys))
    weights = exact_attention(q, k, one_hot, **options)[0]
    # The query heads of a group become rows.
    q, weights, grad_out = (
        real_values(x).reshape(*heads, -1, x.shape[3]) for x in (q, weights, grad_out)
    )
    grad_weights = grad_out @ real_values(v).swapaxes(2, 3)
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(3, keepdims=True))
    grad_scores *= options.get("scale", q.shape[3] ** -0.5)
    return {
        "q": grad_scores @ real_values(k),
        "k": grad_scores.swapaxes(2, 3) @ q,
        "v": weights.swapaxes(2, 3) @ grad_out,
    }


def assert_gradients(q, k, v, **options):
    """Returns them."""
    grad_out = normal((*q.shape[:3], v.shape[3]), q.dtype, seed=9)
    ours = gradients(q, k, v, grad_out, **options)
    for name, exact in exact_gradients(q, k, v, grad_out, **options).items():
        error = relative_error(ours[name].reshape(exact.shape), exact)
        assert error <= TOLERANCES[q.dtype.name], f"the gradient of {name} is off by {error:.3g}"
    return ours
