"""The work that a call cannot avoid."""

from __future__ import annotations

import math

from anyattn._core.arrays import Form
from anyattn._problem.model import Inputs, Problem
from anyattn._problem.visibility import visible_scores


def flops(problem: Problem, inputs: Inputs) -> int:
    """Multiplies and adds of the two products, over visible scores only."""
    return 2 * visible_scores(problem, inputs) * (problem.head_size + problem.value_size)


def bytes_moved(problem: Problem) -> int:
    """The size of the inputs and the output, each element counted once."""
    tensors = (problem.q, problem.k, problem.v, problem.mask, problem.out, *problem.variant)
    forms = [tensor.without_repeats() for tensor in tensors if isinstance(tensor, Form)]
    return sum(math.prod(form.shape) * form.dtype.size for form in forms)
