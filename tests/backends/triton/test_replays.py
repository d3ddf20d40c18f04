"""Warm calls repeat an earlier call's launches, and new lengths compile nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
from optional import require

import anyattn

torch = require("torch")
pytestmark = pytest.mark.usefixtures("gpu")


def normal(*shape):
    return torch.randn(shape).half().cuda()


def on_cpu(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu().double() if value.dtype == torch.float16 else value.cpu()


def check(*tensors, function=anyattn.attention, **options):
    found = function(*tensors, **options)
    exact = function(*map(on_cpu, tensors), **{name: on_cpu(it) for name, it in options.items()})
    torch.testing.assert_close(on_cpu(found), exact, atol=4e-3, rtol=4e-3)


@contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def cold_calls():
    from anyattn._backends.triton.execution import TritonPlan

    return counting(TritonPlan, "run")


def compilations():
    from anyattn._backends.triton import launch

    return counting(launch, "build")


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_replay_reads_its_own_tensors():
    same = normal(1, 2, 130, 16)
    for _ in range(2):
        check(same, same, same, causal=True)
    with cold_calls() as cold:
        check(*(normal(1, 2, 130, 16) for _ in "qkv"), causal=True)
    assert not cold.called


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_growing_cache_is_planned_once_in_256_keys(layout):
    def laid_out(*shape):
        return normal(*shape) if layout == "bhsd" else normal(*shape).transpose(1, 2).contiguous()

    with cold_calls() as cold:
        for keys in (509, 510, 511, 512, 513, 600, 767):
            check(
                *(laid_out(2, h, n, 16) for h, n in ((2, 1), (1, keys), (1, keys))), layout=layout
            )
    assert cold.call_count <= 2


def test_a_replay_takes_no_call_that_is_wrong():
    q, k = normal(1, 2, 1, 16), normal(1, 1, 20, 16)
    for _ in range(3):
        check(q, k, k)
    with pytest.raises(anyattn.InputError, match="same length"):
        anyattn.attention(q, k, k[:, :, :19])
    with pytest.raises(anyattn.InputError, match="is on device cpu"):
        anyattn.attention(q, k, k.cpu())
    assert anyattn.attention(q, k.clone().requires_grad_(), k).requires_grad


def test_every_call_with_dropout_draws_one_seed():
    """Or else a checkpoint would drop other weights when it runs its layer again."""
    q, k = normal(1, 2, 1, 16), normal(1, 1, 20, 16)
    results = []
    for _ in range(3):
        torch.manual_seed(0)
        results.append(anyattn.attention(q, k, k, dropout_p=0.5))
    assert all(torch.equal(it, results[0]) for it in results)


def test_threads_that_start_together_share_one_kernel(monkeypatch):
    """A second one would replace the first, whose code Triton then unloads under its replays."""
    from anyattn._backends.triton import launch

    lock, waiting = threading.Lock(), threading.Barrier(2)

    class SlowLock:
        def __enter__(self):
            waiting.wait(60)
            lock.acquire()

        def __exit__(self, *error):
            lock.release()

    monkeypatch.setattr(launch, "_lock", SlowLock())
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "build", lambda *_: mock.MagicMock())
    nothing = launch.Launch(None, (1, 1, 1), (), 4, 1)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: launch.compiled(nothing, None, 0), range(2))
    assert first is second


def test_a_kernel_that_does_not_fit_is_refused_each_time(monkeypatch):
    from anyattn._backends.triton import launch

    too_large = require("triton").OutOfResources(2, 1, "shared memory")
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "build", mock.Mock(side_effect=too_large))
    q = normal(1, 3, 17, 16)
    for _ in range(3):
        with pytest.raises(anyattn.UnsupportedError, match="pass smaller tiles"):
            anyattn.attention(q, q, q)


def test_a_functions_numbers_and_tables_are_never_stale():
    q, k = normal(1, 2, 1, 16), normal(1, 1, 20, 16)
    with cold_calls() as cold:
        for hidden in (0, 0, 0, 1, 1, 1):
            kinds = torch.randint(3, (20,))
            tables = map(anyattn.table, (kinds.cuda(), kinds))
            found, exact = (
                anyattn.attention(*tensors, mask_mod=lambda b, h, i, j: table[j] != hidden)  # noqa: B023
                for tensors, table in zip(((q, k, k), map(on_cpu, (q, k, k))), tables, strict=True)
            )
            torch.testing.assert_close(on_cpu(found), exact, atol=4e-3, rtol=4e-3)
    assert cold.call_count == 2


def test_new_lengths_under_a_padding_mask_compile_nothing():
    def step(keys):
        k, mask = normal(2, 1, keys, 16), torch.arange(keys) >= torch.tensor([0, 2])[:, None]
        check(normal(2, 2, 1, 16), k, k, mask=mask.view(2, 1, 1, keys).cuda())

    step(600)
    with compilations() as built:
        for keys in (3, 16, 100, 511, 1024, 2500):
            step(keys)
    assert not built.called


def cache_step(capacity, lengths):
    from anyattn.integrations.flash_attn import flash_attn_with_kvcache

    tensors = [normal(2, n, 1, 16) for n in (1, capacity, capacity, 1, 1)]
    tables = [it(torch.rand(capacity, 8)).half().cuda() for it in (torch.cos, torch.sin)]
    return flash_attn_with_kvcache, [*tensors, *tables, torch.tensor(lengths).int().cuda()]


def test_new_capacities_compile_nothing():
    function, arguments = cache_step(600, [7, 599])
    function(*arguments)
    with compilations() as built:
        for capacity in (16, 100, 1031):
            check(*cache_step(capacity, [0, capacity - 1])[1], function=function)
    assert not built.called


def packed_step():
    from anyattn.integrations.flash_attn import flash_attn_varlen_func

    bounds = torch.tensor([0, 7, 18]).int().cuda()
    return flash_attn_varlen_func, [*normal(3, 20, 1, 16), bounds, bounds, 20, 20]


def packed_cache_step():
    from anyattn.integrations.flash_attn_interface import flash_attn_with_kvcache

    def step(*tensors):
        *tensors, cos, sin, bounds, lengths = tensors
        return flash_attn_with_kvcache(
            *tensors, None, cos, sin, lengths, cu_seqlens_q=bounds, cu_seqlens_k_new=bounds,
            attention_chunk=8, causal=True,
        )  # fmt: skip

    _, (_, k_cache, v_cache, _, _, *tables, lengths) = cache_step(100, [7, 50])
    (q, k, v), bounds = normal(3, 4, 1, 16), torch.tensor([0, 3, 4]).int().cuda()
    return step, [q, k_cache, v_cache, k, v, *tables, bounds, lengths]


STEPS = {
    "cache": lambda: cache_step(100, [7, 50]),
    "packed": packed_step,
    "packed cache": packed_cache_step,
}


def test_flash_attn_3_appends_to_a_float8_cache_without_waiting():
    from anyattn.integrations.flash_attn_interface import flash_attn_with_kvcache

    tensors = [torch.randn(2, n, 1, 32).to(torch.float8_e4m3fn) for n in (1, 20, 20, 1, 1)]
    lengths = torch.tensor([7, 19])
    *moved, moved_lengths = (it.clone().cuda() for it in (*tensors, lengths))
    with never_waiting():
        out = flash_attn_with_kvcache(*moved, cache_seqlens=moved_lengths)
    exact = flash_attn_with_kvcache(*tensors, cache_seqlens=lengths)
    torch.testing.assert_close(out.cpu(), exact, atol=0.02, rtol=0.02)
    assert torch.equal(moved[2].cpu().float(), tensors[2].float())


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_flash_attn_never_waits_and_can_be_captured(kind):
    function, arguments = STEPS[kind]()
    places = arguments[3 if kind == "packed" else -1]
    with never_waiting():
        function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*arguments)
    places[1] = 12
    exact = function(*map(on_cpu, arguments))
    graph.replay()
    torch.testing.assert_close(on_cpu(out), exact, atol=4e-3, rtol=4e-3)
