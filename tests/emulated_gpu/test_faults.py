"""The emulated GPU fails where a real one would, so that passing on it means something."""

import numpy as np
import pytest
from backend_rules.triton import EMULATED
from optional import require

from emulated_gpu import ptx

KERNEL = """
.entry kernel(.param .u64 .ptr .global .align 1 kernel_param_0) {{
    ld.param.u64 %rd1, [kernel_param_0];
    mov.u32 %r1, %tid.x;
    mad.wide.u32 %rd1, %r1, 4, %rd1;
    mov.u32 %r2, global_smem;
    {}
    ret;
}}
"""


def run(body, threads=32):
    """Each thread starts with the address of its own word in %rd1, and its number in %r1."""
    words = np.zeros(threads, np.uint32)
    span = (words.ctypes.data, words.ctypes.data + words.nbytes)
    arguments = [span[0].to_bytes(8, "little")]
    ptx.launch(ptx.parse(KERNEL.format(body)), "kernel", (1, 1, 1), threads, 64, arguments, [span])
    return words


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.b32 [%rd1+4], %r1;", "outside every allocation, 4 bytes past"),
        ("ld.global.b32 %r3, [%rd1+-4];", "outside every allocation"),
        ("ld.global.v2.b32 {%r3, %r4}, [%rd1];", "misaligned access of 8 bytes"),
        ("st.shared.b32 [%r2+64], %r1;", "outside the 64 bytes of shared memory"),
        ("cp.async.ca.shared.global [%r2], [%rd1+4], 4;", "outside every allocation"),
        (
            "mbarrier.init.shared::cta.b64 [%r2], 1;"
            "mbarrier.try_wait.parity.shared.b64 %p1, [%r2], 0;",
            "deadlock",
        ),
        ("bar.sync 1, 64;", "deadlock"),
    ],
)
def test_faults(body, message):
    with pytest.raises(ptx.Fault, match=message):
        run(body)


def test_an_unknown_instruction_is_never_passed_over():
    with pytest.raises(NotImplementedError, match=r"cannot run `nanosleep\.u32 5`"):
        run("nanosleep.u32 5;")


def test_memory_that_nothing_wrote_holds_nan():
    words = run("ld.shared.b32 %r3, [%r2]; st.global.b32 [%rd1], %r3;")
    assert np.isnan(words.view(np.float32)).all()


def test_threads_that_branch_apart_meet_at_a_barrier():
    """Only thread 0 writes, in code that lies after the barrier's."""
    words = run(
        """setp.eq.u32 %p1, %r1, 0; @%p1 bra $write;
        $meet: bar.sync 0; ld.shared.b32 %r3, [%r2]; st.global.b32 [%rd1], %r3; ret;
        $write: st.shared.b32 [%r2], 7; bra.uni $meet;"""
    )
    assert (words == 7).all()


@pytest.mark.skipif(not EMULATED, reason="this machine's GPU is real")
def test_tensors_keep_to_their_device(gpu):
    torch = require("torch")
    host = torch.ones(4, requires_grad=True)
    doubled = host.cuda()[1:] * 2
    assert (str(doubled.device), host.is_cpu, doubled.cpu().is_cpu) == ("cuda:0", True, True)
    assert torch.autograd.grad(doubled.sum(), host)[0].is_cpu
    assert torch.empty_like(doubled).isnan().all()
    with pytest.raises(RuntimeError, match="different devices"):
        doubled + host[1:]
    with pytest.raises(TypeError, match="to numpy"):
        doubled.detach().numpy()
