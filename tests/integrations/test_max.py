"""The Mojo op, for real. Compiling is slow, so every graph that runs is compiled in one go."""

import ctypes
import importlib.util
import os
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import processes
import pytest
from backend_rules.triton import to_numpy, to_tensor
from optional import require
from support import assert_accurate, exact_attention, random_qkv

import anyattn
from anyattn import InputError, UnsupportedError
from anyattn._api import prepare
from anyattn._backends import triton
from anyattn._backends.cpu.c_library import ARGUMENTS, AXES, TENSORS
from anyattn.integrations.max import fused_attention
from anyattn.integrations.max._cuda import REFUSED, Launcher

EXAMPLE = Path(__file__).parents[2] / "examples" / "max_attention.py"
HEAD_SIZE = 8
CAUSAL = {"scale": -0.3, "causal": True}
WINDOWED = {"window": (20, 3), "layout": "bshd"}


def types_of(*shapes, dtype="float32", device="CPU"):
    from max.dtype import DType
    from max.graph import DeviceRef, TensorType

    return [TensorType(DType[dtype], shape, getattr(DeviceRef, device)()) for shape in shapes]


def add_graphs(module):
    """Returns a function that registers the second graph's kernel, which is held back."""
    from max.graph import Graph

    from anyattn.integrations.max import _graph

    shapes = [[f"{name}_{axis}" for axis in "bhs"] + [HEAD_SIZE] for name in "qkv"]
    Graph("symbolic", partial(fused_attention, **CAUSAL), types_of(*shapes), module=module)

    def hold_back(library):
        libraries.append(library)
        return library.fingerprint

    libraries, types = [], types_of((70, 4, 12), (90, 2, 12), (90, 2, 5), dtype="float16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_graph, "register", hold_back)
        Graph("windowed", partial(fused_attention, **WINDOWED), types, module=module)
    return partial(_graph.register, *libraries)


def run(model, *arrays):
    from max.driver import Buffer

    (result,) = model.execute(*(Buffer.from_numpy(array.copy()) for array in arrays))
    return result.to_numpy()


def check_symbolic_shapes(model):
    for queries, keys in ((1, 9000), (3, 5), (333, 700), (40, 7), (5, 0), (0, 5)):
        inputs = random_qkv(queries, keys, batch=2, heads=6, kv_heads=2, head_size=HEAD_SIZE)
        out = run(model, *inputs)
        assert_accurate(out, exact_attention(*inputs, **CAUSAL)[0])
        np.testing.assert_array_equal(out, anyattn.attention(*inputs, **CAUSAL))
    q, k, v = random_qkv(4, 5, batch=2, heads=6, kv_heads=2, head_size=HEAD_SIZE)
    for inputs, message in (
        ((q[:, :5], k, v), "multiple of k's"),
        ((q[:1], k, v), "same batch size"),
        ((q, k, v[:, :, :4]), "same heads and length"),
    ):
        with pytest.raises(Exception, match=message):
            run(model, *inputs)


def check_windowed(model, register):
    shape = {"heads": 4, "kv_heads": 2, "head_size": 12, "value_size": 5, "dtype": "float16"}
    inputs = [array[0].swapaxes(0, 1) for array in random_qkv(70, 90, **shape)]
    with pytest.raises(Exception, match="this process has no kernel"):
        run(model, *inputs)
    register()
    assert_accurate(run(model, *inputs), exact_attention(*inputs, **WINDOWED)[0])


def check_bad_arguments():
    from max.graph import Graph

    fine = [(4, HEAD_SIZE)] * 3
    for types, options, error, message in (
        (types_of((4, 8), (4, 9), (4, 8)), {}, InputError, "same head size"),
        (types_of((4, "d"), (4, 8), (4, 8)), {}, InputError, "head size of q must be a number"),
        (types_of((8,), (8,), (8,)), {}, InputError, "q must be"),
        (types_of(*fine, dtype="uint8"), {}, InputError, "dtype uint8"),
        (types_of(*[(4, 2000)] * 3), {}, UnsupportedError, "head sizes above"),
        (types_of(*fine), {"scale": np.nan}, InputError, "scale"),
        (types_of(*fine), {"tiles": (4, 4)}, InputError, "tiles"),
        (types_of(*fine[:2]) + types_of(fine[2], device="GPU"), {}, InputError, "move them to one"),
    ):
        with pytest.raises(error, match=message), Graph("bad", input_types=types) as graph:
            fused_attention(*graph.inputs, **options)
    with pytest.raises(InputError, match=r"call anyattn\.attention"):
        fused_attention(*random_qkv(4, 4))


def check_transfers():
    """The graph is only built: running it would take an accelerator."""
    from max.graph import Graph

    types = types_of(*[(4, HEAD_SIZE)] * 3, device="GPU")
    with Graph("moved", input_types=types) as graph:
        out = fused_attention(*graph.inputs, via_host=True)
        graph.output(out)
    assert out.device == types[0].device
    assert repr(graph).count("mo.transfer") == 4


def build_and_run():
    example = runpy.run_path(str(EXAMPLE))
    from max.driver import CPU
    from max.engine import InferenceSession

    graph = example["build_graph"]()
    register = add_graphs(graph.module)
    session = InferenceSession(devices=[CPU()])
    models = session.load_all(graph.module, custom_extensions=graph.kernel_libraries_paths)
    assert example["run"](models["fused_attention"])
    check_symbolic_shapes(models["symbolic"])
    check_windowed(models["windowed"], register)
    check_bad_arguments()
    check_transfers()


def compile_for_virtual_gpus():
    from max import driver
    from max.engine import InferenceSession
    from max.graph import Graph

    types = types_of(*[(1, 4, "tokens", 16)] * 3, dtype="float16", device="GPU")
    attend = partial(fused_attention, causal=True, tiles=anyattn.Tiles(16, 16))
    driver.set_virtual_device_api("cuda")
    driver.set_virtual_device_target_arch("sm_80")
    driver.set_virtual_device_count(1)
    graph = Graph("on_a_gpu", attend, types)
    assert "mo.transfer" not in repr(graph) and graph.output_types == types[:1]
    InferenceSession(devices=[driver.Accelerator()]).compile(graph)
    driver.set_virtual_device_count(0)
    if not driver.accelerator_count():
        with pytest.raises(UnsupportedError, match="not on this machine; pass via_host=True"):
            Graph("absent", attend, types)


def run_with_max(function, tmp_path, monkeypatch):
    if not (os.environ.get("CI") or importlib.util.find_spec("max")):
        pytest.skip("MAX is not installed")
    monkeypatch.setattr(processes, "HANG_SECONDS", 900)
    return processes.run_isolated(
        function,
        MODULAR_TELEMETRY_ENABLED="false",
        MODULAR_CRASH_REPORTING_ENABLED="false",
        MODULAR_CACHE_DIR=tmp_path,
        TMPDIR=tmp_path,
    )


def test_a_graph_compiles_for_a_gpu_that_is_not_here(tmp_path, monkeypatch):
    require("triton")
    run_with_max(compile_for_virtual_gpus, tmp_path, monkeypatch)
    compiled = (path for path in tmp_path.glob(".max_cache/**/*") if path.is_file())
    assert any(b"AsyncRT_DeviceStream_cuda_stream" in path.read_bytes() for path in compiled)


def test_the_gpu_launcher_as_the_op_calls_it(gpu):
    """This needs no MAX, which cannot run on the emulated GPU."""
    target = "sm_{}{}".format(*require("torch").cuda.get_device_capability())
    options, sizes = {"scale": -0.3, "window": (20, 3)}, {"head_size": 16, "dtype": "float16"}
    inputs = random_qkv(37, 90, batch=2, heads=4, kv_heads=2, **sizes)
    problem = prepare(*inputs, **options).problem
    addresses = Launcher(
        triton.standalone_kernel(problem, anyattn.Tiles(16, 16), target), 0
    ).entries()
    launch = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(addresses[0])
    entries = (ctypes.c_void_p * len(addresses))(*addresses)
    tensors = dict(zip(TENSORS, map(to_tensor, (*inputs, inputs[0] * np.nan)), strict=True))
    fields = dict.fromkeys(ARGUMENTS.fields, 0) | {"scale": np.float64(-0.3).view(np.int64)}
    fields |= {"batch": 2, "heads": 4, "kv_heads": 2, "queries": 37, "keys": 90}
    for name, tensor in tensors.items():
        fields[name] = tensor.data_ptr()
        fields |= {f"{name}_{axis}": it for axis, it in zip(AXES, tensor.stride(), strict=False)}
    for wrong in ({"kv_heads": 3}, {"kv_heads": 0}, {"q": fields["q"] + 2}, {"keys": 2**30}):
        assert launch(entries, ARGUMENTS.pack(fields | wrong), None) == REFUSED
    assert launch(entries, ARGUMENTS.pack(fields | {"queries": 0}), None) == 0
    assert launch(entries, ARGUMENTS.pack(fields), None) == 0
    assert_accurate(to_numpy(tensors["out"]), exact_attention(*inputs, **options)[0])


def test_the_example_and_other_graphs(tmp_path, monkeypatch):
    printed = run_with_max(build_and_run, tmp_path, monkeypatch)
    for size in ("8 x 8", "32 x 32", "4096 x 64"):
        assert f"{size}: relative error" in printed


def test_a_renamed_private_name_is_refused_clearly():
    from anyattn.integrations.max._private import import_op

    with pytest.raises(anyattn.UnsupportedError, match=r"release of MAX.*_import_kernels"):
        import_op(object(), "op", None)


def test_without_max_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setitem(sys.modules, "max.dtype", None)
    with pytest.raises(ImportError, match=r"anyattn\[max\]"):
        fused_attention(None, None, None)
    assert os.environ["MODULAR_TELEMETRY_ENABLED"] == "false"
