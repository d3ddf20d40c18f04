"""The results of the rows past `q_lengths`, for the back ends that compute in host memory."""

from __future__ import annotations

import numpy as np

from anyattn._core.arrays import Array
from anyattn._problem.model import Inputs, Problem
from anyattn._problem.positions import queries_of, rows_of


def fill_padding(
    problem: Problem, inputs: Inputs, out: Array, lse: Array | None, stats: Array | None
) -> None:
    rows, queries = rows_of(problem, inputs), queries_of(problem, inputs)
    leading = problem.out.shape[:3]
    results = [(out.to_numpy(problem.out), 0.0)]
    if lse:
        results.append((lse.to_numpy().reshape(leading), -np.inf))
    if stats:
        results.append((stats.to_numpy().reshape(*leading, 2), 0.0))
    is_packed = problem.ragged and problem.ragged.packed_queries
    for b in np.flatnonzero(queries < rows):
        entry, start = (
            (0, inputs.sequences.q_starts[b]) if inputs.sequences and is_packed else (b, 0)
        )
        for result, value in results:
            result[entry, :, start + queries[b] : start + rows[b]] = value
