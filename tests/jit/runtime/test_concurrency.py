"""Calls from many threads, the GIL, Ctrl-C, and the interpreter's exit."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optional import require
from processes import posix_only, run_isolated
from support import assert_matches_reference, random_qkv

import anyattn


@pytest.fixture(params=["pool", "openmp"])
def runtime(request):
    if request.param == "openmp":
        require("torch")
    return request.param


def use_two_threads(runtime):
    if runtime == "openmp":
        import torch

        torch.set_num_threads(2)
    anyattn.set_num_threads(2)


def call_from_many_threads(runtime):
    use_two_threads(runtime)
    shapes = [(1, 9), (1, 3000), (77, 200), (300, 300)]
    problems = [random_qkv(*shape, heads=4, seed=seed) for shape in shapes for seed in range(2)]

    def attend(turn):
        return anyattn.attention(*problems[turn % len(problems)], causal=True)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(attend, range(400)))
    expected = [assert_matches_reference(*problem, causal=True) for problem in problems]
    for turn, result in enumerate(results):
        np.testing.assert_array_equal(result, expected[turn % len(problems)])


def test_many_threads_call_at_once_from_a_cold_start(runtime):
    run_isolated(call_from_many_threads, runtime, OMP_WAIT_POLICY="passive")


def watch_calls_in_progress(runtime):
    """Python code can see a half-written result only if the kernel runs without the GIL."""
    use_two_threads(runtime)
    q, k, v = random_qkv(512, 8000, heads=8)

    def is_seen_half_done(caller):
        out = np.zeros_like(q)
        call = caller.submit(anyattn.attention, q, k, v, out=out)
        seen = False
        while not call.done():
            time.sleep(0.0005)
            seen |= bool(out[0, 0, 0, 0]) and not out[0, -1, 0, 0]
        call.result()
        return seen

    # The watcher is then never made to hand over the GIL between its two looks.
    sys.setswitchinterval(100)
    with ThreadPoolExecutor(1) as caller:
        for threads in (1, 2):
            anyattn.set_num_threads(threads)
            assert any(is_seen_half_done(caller) for _ in range(50))


def test_the_gil_is_released(runtime):
    run_isolated(watch_calls_in_progress, runtime)


def long_problem(queries):
    """Many seconds of work on a few bytes."""
    q, k, v = random_qkv(queries, 1, batch=64)
    keys = min(1 << 22, (1 << 27) // queries)
    return q, *(np.broadcast_to(x, (64, 1, keys, 8)) for x in (k, v))


def interrupt_a_long_call(queries, threads):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    anyattn.set_num_threads(threads)
    short, long = random_qkv(queries, 3000, heads=4), long_problem(queries)
    expected = assert_matches_reference(*short)
    out = np.zeros_like(long[0])

    def interrupt_once_it_has_begun():
        while not out.any():
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_once_it_has_begun, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        anyattn.attention(*long, out=out)
    np.testing.assert_array_equal(anyattn.attention(*short), expected)
    assert not out.any(axis=-1).all(), "the call ran to its end"


# Decode, prefill over split keys, and prefill over all keys.
@posix_only
@pytest.mark.parametrize(("queries", "threads"), [(4, 1), (4, 2), (24, 2), (300, 1)])
def test_ctrl_c_ends_a_long_call_and_the_next_one_works(queries, threads):
    run_isolated(interrupt_a_long_call, queries, threads)


def exit_with_calls_in_flight(runtime):
    use_two_threads(runtime)
    short, long = random_qkv(200, 200, heads=4), long_problem(24)
    out = np.zeros_like(long[0])

    def call_forever(*inputs, **options):
        while True:
            anyattn.attention(*inputs, **options)

    anyattn.attention(*short)
    threading.Thread(target=call_forever, args=long, kwargs={"out": out}, daemon=True).start()
    threading.Thread(target=call_forever, args=short, daemon=True).start()
    while not out.any():
        time.sleep(0.001)


def test_the_interpreter_exits_cleanly_with_calls_in_flight(runtime):
    run_isolated(exit_with_calls_in_flight, runtime)
