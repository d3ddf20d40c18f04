"""The work that a call cannot avoid."""

from __future__ import annotations

import math

from anyattn.problem.model import Inputs, Problem
from anyattn.problem.visibility import visible_scores


def flops(problem: Problem, inputs: Inputs) -> int:
    """Multiplies and adds of the two products, over visible scores only."""
    return 2 * visible_scores(problem, inputs) * (problem.head_size + problem.value_size)


def bytes_moved(problem: Problem) -> int:
    """The size of the inputs and the output, each element counted once."""
    forms = (problem.q, problem.k, problem.v, problem.mask, problem.out)
    return sum(math.prod(form.without_repeats().shape) * form.dtype.size for form in forms if form)
