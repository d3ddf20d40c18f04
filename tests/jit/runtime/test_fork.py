"""A forked child has none of its parent's threads, and libgomp would wait for them forever."""

import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from jit.harness import Snippet
from optional import require
from processes import posix_only, run_isolated, run_script
from support import assert_matches_reference, random_qkv

import anyattn
from anyattn._jit.loader import load
from anyattn._jit.target import host_target

pytestmark = posix_only


def in_child(function):
    child = os.fork()
    if child == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def fork_after_threaded_calls(with_torch):
    if with_torch:
        import torch

        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()
    anyattn.set_num_threads(2)
    inputs = random_qkv(300, 300, heads=4)
    expected = assert_matches_reference(*inputs)
    if with_torch:
        inputs = [torch.from_numpy(array) for array in inputs]

    def attend():
        np.testing.assert_array_equal(anyattn.attention(*inputs), expected)
        if sys.platform == "linux":
            assert len(os.listdir("/proc/self/task")) > 1, "it has no helper of its own"

    attend()
    in_child(lambda: (attend(), in_child(attend), attend()))
    attend()


@pytest.mark.parametrize("with_torch", [False, True], ids=["pool", "openmp"])
def test_children_and_grandchildren_use_threads(with_torch):
    if with_torch:
        require("torch")
    run_isolated(fork_after_threaded_calls, with_torch)


def fork_after_a_call_that_was_the_first_parallel_one(kind):
    import torch

    torch.set_num_threads(2)
    anyattn.set_num_threads(2)
    inputs = random_qkv(1024, 1024, heads=4, head_size=16)
    expected = anyattn.attention(*(inputs if kind == "numpy" else map(torch.from_numpy, inputs)))

    def use_pytorchs_threads():
        signal.alarm(30)
        assert torch.ones(1 << 20).sum() == 1 << 20
        q, k, v = (torch.from_numpy(array).requires_grad_() for array in inputs)
        out = anyattn.attention(q, k, v)
        out.sum().backward()
        np.testing.assert_array_equal(out.detach(), expected)
        np.testing.assert_allclose(v.grad.sum(2), 1024, rtol=1e-4)

    in_child(use_pytorchs_threads)
    use_pytorchs_threads()


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_call_leaves_pytorch_able_to_fork(kind):
    require("torch")
    run_isolated(fork_after_a_call_that_was_the_first_parallel_one, kind)


def test_a_first_import_in_the_child_of_a_pytorch_process():
    require("torch")
    script = """
import os, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if os.fork() == 0:
    import anyattn, numpy
    anyattn.set_num_threads(2)
    x = numpy.ones((4, 300, 8), "float32")
    os._exit(0 if abs(anyattn.attention(x, x, x) - 1).max() < 1e-6 else 1)
print(os.wait()[1])
"""
    assert run_script(script) == "0"


def fork_while_another_thread_is_busy():
    anyattn.set_num_threads(2)
    inputs = random_qkv(300, 300, heads=4)
    expected = anyattn.attention(*inputs)
    compiling = threading.Event()

    def emit_slowly(*_):
        compiling.set()
        time.sleep(0.2)

    def keep_busy():
        load(Snippet(emit_slowly), host_target(), "snippet")
        while True:
            anyattn.attention(*inputs)

    def compile_and_attend():
        assert load(Snippet(lambda *_: None), host_target(), "snippet")
        np.testing.assert_array_equal(anyattn.attention(*inputs), expected)

    threading.Thread(target=keep_busy, daemon=True).start()
    compiling.wait()
    for _ in range(5):
        in_child(compile_and_attend)


def test_a_fork_during_another_threads_compilation_or_call():
    run_isolated(fork_while_another_thread_is_busy)
