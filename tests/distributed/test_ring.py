"""Results and gradients on real ranks, against dense float64."""

import math

import numpy as np
import pytest
from optional import require

torch = require("torch")

from distributed import jobs  # noqa: E402
from distributed.cluster import needs_loopback  # noqa: E402
from distributed.whole import dense_results, token_numbers  # noqa: E402
from support import relative_error  # noqa: E402

pytestmark = needs_loopback

both_orders = pytest.mark.parametrize("order", ["contiguous", "zigzag"])
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Problem:
    """Two batch entries, and four heads over two."""

    def __init__(self, q_lengths, k_lengths=None, order="zigzag", dtype=torch.float32, batch=2):
        self._order = order
        self._rows = token_numbers(q_lengths, order)
        self._keys = token_numbers(k_lengths or q_lengths, order)
        queries, keys = sum(q_lengths), sum(k_lengths or q_lengths)
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(batch, *shape, generator=generator).to(dtype)

        self.tensors = {
            "q": normal(4, queries, 16),
            "k": normal(2, keys, 16),
            "v": normal(2, keys, 8),
        }
        self.grad_out, self.grad_lse = normal(4, queries, 8), normal(4, queries)

    def on_ranks(
        self, cluster, options, wrapper=None, view=lambda it: it, back=lambda it: it, job=jobs.train
    ):
        """The ranks' results, put together again. They get `view` of each q, k and v."""
        arguments = []
        for rows, keys in zip(self._rows, self._keys, strict=True):
            own = {n: view(self.tensors[n][:, :, rows if n == "q" else keys]) for n in "qkv"}
            grad_out = view(self.grad_out[:, :, rows])
            grad_lse = self.grad_lse[:, :, rows][(0,) * (4 - grad_out.ndim)]
            keywords = options | {"order": self._order}
            arguments.append((self.tensors | own, grad_out, grad_lse, keywords, wrapper))
        self.shards = cluster.run(job, arguments)
        results = {}
        for name in self.shards[0]:
            parts = [shard[name] for shard in self.shards]
            if name in ("sinks", "table", "alibi_slopes", "scale"):
                results[name] = sum(parts)
                continue
            parts = [it[(None,) * (3 - it.ndim)] if name == "lse" else back(it) for it in parts]
            places = torch.cat(self._keys if name in "kv" else self._rows)
            results[name] = torch.cat(parts, dim=2)[:, :, places.argsort()]
        return results

    def check(self, cluster, options, tolerance=None, **how):
        results = self.on_ranks(cluster, options, **how)
        exact = dense_results(self.tensors, self.grad_out, self.grad_lse, options)
        assert results.keys() == exact.keys()
        for name, result in results.items():
            finite = exact[name].isfinite()
            assert torch.equal(result[~finite].double(), exact[name][~finite]), name
            error = relative_error(result[finite].double(), exact[name][finite])
            assert error <= (tolerance or TOLERANCES[self.tensors["q"].dtype]), name
        return results


@both_orders
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window": (11, None)},
        {"window": (3, 50)},
        {"window": (0, 0), "scale": -0.3},
        {"causal": True, "q_offset": -45},
        {"causal": True, "window": (20, 0), "q_offset": [30, -25]},
    ],
    ids=str,
)
def test_positions_are_those_of_the_whole_sequence(cluster, ranks, order, options):
    Problem([37, 40, 33, 38][:ranks], order=order).check(cluster, options)


@both_orders
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (9, 2), "q_offset": 0}])
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"),
    [
        ([1, 150], None),
        ([0, 21, 0, 5], None),
        ([1, 1, 1, 0], None),
        ([9, 0, 4], [0, 70, 13]),
        ([40, 30], [3, 8]),
        ([3, 2], [0, 0]),
        ([0, 0], [3, 2]),
        ([0, 0, 0], None),
    ],
    ids=str,
)
def test_uneven_and_empty_shards(cluster, q_lengths, k_lengths, order, options):
    Problem(q_lengths, k_lengths, order).check(cluster, options)


def test_an_empty_batch(cluster):
    assert Problem([3, 4], batch=0).check(cluster, {})["out"].shape == (0, 4, 7, 8)


@pytest.mark.parametrize("q_offset", [-(2**60), 2**60])
def test_the_furthest_offsets(cluster, q_offset):
    Problem([5, 6]).check(cluster, {"causal": True, "q_offset": q_offset})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(cluster, dtype):
    results = Problem([30, 31, 29], dtype=dtype).check(cluster, {"causal": True})
    assert {results[name].dtype for name in ("out", "q", "k", "v")} == {dtype}
    assert results["lse"].dtype == torch.promote_types(dtype, torch.float32)


@both_orders
def test_softcap_alibi_and_sinks(cluster, order):
    problem = Problem([30, 2, 29], order=order)
    problem.tensors["sinks"] = torch.tensor([0.5, 4.0, -math.inf, -2.0])
    slopes = np.array([0.2, 0.1, 0.05, 0.0])
    problem.check(cluster, {"causal": True, "q_offset": -3, "softcap": 2.0, "alibi_slopes": slopes})


def test_blocks_whose_scores_lie_far_apart(cluster):
    problem = Problem([20, 20, 20], order="contiguous", dtype=torch.float64)
    problem.tensors["k"][:, :, 20:40] *= 500
    problem.check(cluster, {"causal": True}, 1e-10)


def test_heads_after_tokens(cluster):
    problem = Problem([21, 34])

    def swapped(tensor):
        return tensor.transpose(1, 2).contiguous()

    plain = problem.check(cluster, {"causal": True})
    options = {"causal": True, "layout": "bshd"}
    torch.testing.assert_close(problem.on_ranks(cluster, options, None, swapped, swapped), plain)
    assert all(shard["out"].is_contiguous() for shard in problem.shards)


def test_no_batch_axis(cluster):
    Problem([21, 34], batch=1).check(cluster, {}, view=lambda it: it[0], back=lambda it: it[None])


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant", "compile"])
def test_under_checkpointing_and_compilation(cluster, wrapper):
    Problem([21, 34]).check(cluster, {"causal": True}, wrapper=wrapper)


def test_autocast(cluster):
    results = Problem([21, 34]).check(cluster, {}, 2e-2, wrapper="autocast")
    assert (results["out"].dtype, results["q"].dtype) == (torch.bfloat16, torch.float32)


@both_orders
def test_a_nan_reaches_only_the_rows_that_see_it(cluster, order):
    problem = Problem([10, 10, 10], order=order)
    problem.tensors["k"][:, :, 8] = problem.tensors["v"][:, :, 19] = math.nan
    out = problem.on_ranks(cluster, {"window": (3, 0)})["out"]
    expected = torch.zeros(out.shape, dtype=torch.bool)
    expected[:, :, 8:12] = expected[:, :, 19:23] = True
    assert torch.equal(out.isnan(), expected)


def test_the_bits_do_not_depend_on_the_run(cluster):
    problem = Problem([50, 50, 50, 50])
    first, second = (problem.on_ranks(cluster, {"causal": True}) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@both_orders
@pytest.mark.parametrize(
    "options",
    [
        {"variant": "documents", "causal": True},
        {"variant": "documents", "q_offset": [0, 7]},
        {"variant": "holes", "window": (40, 30)},
        {"variant": "hidden"},
        {"variant": "learned", "causal": True, "dropout_p": 0.3, "seed": -5},
        # The ranks draw different seeds.
        {"variant": "none", "dropout_p": 0.3},
    ],
    ids=str,
)
def test_functions_and_dropout_equal_the_call_in_one_process(cluster, order, options):
    problem = Problem([33, 0, 20, 40], [30, 9, 21, 40], order, torch.float64)
    if options["variant"] == "learned":
        shapes = {"table": (4, 200), "alibi_slopes": (4,), "scale": (), "sinks": (4,)}
        problem.tensors |= {name: torch.rand(it).double() for name, it in shapes.items()}
    whole = jobs.train_variant(
        None, problem.tensors, problem.grad_out, problem.grad_lse, options, None
    )
    found = problem.on_ranks(cluster, options, "ring", job=jobs.train_variant)
    torch.testing.assert_close(found, whole, rtol=1e-9, atol=1e-10)
