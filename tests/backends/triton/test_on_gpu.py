"""What only a real GPU can show."""

import pytest
from backend_rules.triton import EMULATED
from optional import require

import anyattn

torch = require("torch")
pytestmark = pytest.mark.skipif(EMULATED, reason="needs a GPU")


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def assert_attends(out, q, k, v):
    weights = (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1)
    torch.testing.assert_close(out.double(), weights @ v.double(), atol=3e-3, rtol=3e-3)


def test_cuda_tensors_go_to_triton_and_stay_on_their_device():
    q = normal(2, 3, 200, 64)
    out, lse = anyattn.attention(q, q, q, return_lse=True)
    assert anyattn.explain(q, q, q).backend == "triton"
    assert out.device == lse.device == q.device
    assert_attends(out, q, q, q)


def test_a_graph_replays_with_new_lengths_pages_and_tables():
    q, pages = normal(2, 4, 1, 64), normal(80, 16, 1, 64)
    table = torch.randperm(80, device="cuda").view(2, 40)
    lengths, keep = torch.tensor([5, 9], device="cuda"), torch.ones(640, device="cuda").bool()

    def step(validate):
        return anyattn.paged_attention(
            q, pages, pages, table, lengths, k_scale=0.5, validate=validate,
            mask_mod=lambda b, h, i, j: keep[j + table[b, 0] * 0],
        )  # fmt: skip

    step(False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(False)
    lengths.copy_(torch.tensor([640, 300]))
    table.copy_(table.flip(1))
    keep[::3] = False
    graph.replay()
    assert torch.equal(out, step(True))


@pytest.mark.parametrize("options", [{"kv_lengths": [3, 4]}, {"dropout_p": 0.1}], ids=str)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_refuses_what_it_would_freeze(options):
    q = normal(2, 1, 8, 64)
    with pytest.raises(anyattn.UnsupportedError, match="CUDA graph cannot capture"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            anyattn.attention(q, q, q, **options)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_only_validation_waits_for_the_device():
    q = normal(2, 2, 50, 64).requires_grad_()
    lengths = torch.tensor([50, 7], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        anyattn.attention(q, q, q, kv_lengths=lengths, q_offset=0, validate=False).sum().backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            anyattn.attention(q, q, q, kv_lengths=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_kernels_follow_the_current_stream():
    q, v = normal(1, 2, 300, 64), torch.zeros(1, 2, 300, 64, device="cuda").half()
    anyattn.attention(q, q, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = anyattn.attention(q, q, v.fill_(1))
    torch.cuda.synchronize()
    assert_attends(out, q, q, v)


def test_more_heads_than_a_grid_axis_holds():
    q = normal(70_000, 3, 2, 16)
    assert_attends(anyattn.attention(q, q, q), q, q, q)


@pytest.mark.parametrize("queries", [1, 256])
@pytest.mark.parametrize("far_axis", [0, 2], ids=["batch", "tokens"])
def test_offsets_past_32_bits(queries, far_axis):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    strides = (2**32, 64, 64, 1) if far_axis == 0 else (64, 64, 2**24, 1)
    memory = torch.empty(2**32 + 2**20, device="cuda", dtype=torch.float16)
    k = memory.as_strided((2, 1, 257, 64), strides).copy_(normal(2, 1, 257, 64))
    q = k[:, :, -queries:]
    assert_attends(anyattn.attention(q, k, k), q, k, k)


def test_a_compiled_model_trains():
    q = normal(1, 2, 200, 64).requires_grad_()

    def loss(x):
        return anyattn.attention(x * 2, x, x, causal=True).float().square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(q), q), torch.autograd.grad(loss(q), q))


@pytest.mark.parametrize("name", ["mask", "mask_mod"])
def test_the_cpu_never_reads_device_memory(name):
    q, keep = torch.ones(4, 8), torch.ones(4, dtype=torch.bool, device="cuda")
    options = {"mask": keep, "mask_mod": lambda b, h, i, j: keep[j]}
    with pytest.raises(anyattn.InputError, match="is on device cuda"):
        anyattn.attention(q, q, q, **{name: options[name]})


def test_tangents_second_derivatives_and_vmap_equal_the_cpus():
    d = require("training.derivatives")
    x, t = (d.tensors(20, 30, size=16, value_size=16, dtype=torch.float32) for _ in range(2))
    f = d.function_of(d.ours, {"causal": True, "kv_lengths": [30, 25], "dropout_p": 0.2, "seed": 1})

    def mapped(f, x, t):
        return torch.vmap(d.gradient_of(d.function_of(d.ours, {"causal": True})))(x)

    on_gpu = [{name: it.cuda() for name, it in each.items()} for each in (x, t)]
    for how in (d.reverse_over_forward, d.reverse_over_reverse, mapped):
        found = [it.cpu() for it in d.flat(how(f, *on_gpu))]
        torch.testing.assert_close(found, d.flat(how(f, x, t)), atol=2e-3, rtol=2e-3)
