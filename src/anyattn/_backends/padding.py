"""The results of the rows past `q_lengths`, for the back ends that compute in host memory."""

from __future__ import annotations

import numpy as np

from anyattn._core.arrays import Array
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import place_of, queries_of, rows_of


def fill_padding(
    problem: Problem, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None
) -> None:
    rows, queries = rows_of(problem, inputs), queries_of(problem, inputs)
    leading = problem.out.shape[:3]
    results = [(out.to_numpy(problem.out), 0.0)]
    if lse:
        results.append((lse.to_numpy().reshape(leading), -np.inf))
    if stats:
        results.append((stats.to_numpy().reshape(*leading, 2), 0.0))
    for b in np.flatnonzero(queries < rows):
        entry, padding = place_of(inputs.cu_seqlens_q, int(b), slice(queries[b], rows[b]))
        for result, value in results:
            result[entry, :, padding] = value
