"""Exported GPU kernels, run by their C example and by a host that knows only their JSON."""

import ctypes
import json
import os
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from backend_rules.triton import EMULATED, to_numpy, to_tensor
from emulated_gpu import driver
from optional import require, require_program
from processes import run_script
from support import assert_accurate, exact_attention, normal, random_mask, random_qkv
from tract_cases import every_case_of_tract
from workbench.export.c_programs import STRICT, execute

import anyattn
from anyattn._cli import main
from anyattn.workbench import export_cuda

pytestmark = pytest.mark.usefixtures("gpu")

C_TYPES = {
    "pointer": ctypes.c_uint64,
    "int64": ctypes.c_int64,
    "int32": ctypes.c_int32,
    "float32": ctypes.c_float,
}
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def current_target():
    return "sm_{}{}".format(*require("torch").cuda.get_device_capability())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(size, hiding):
        options = {"causal": hiding == "causal", "mask": "additive" if hiding == "mask" else None}
        problem, folder = f"2x64x{size}x{size}x100xf16", tmp_path_factory.mktemp("cuda")
        return export_cuda(problem, folder, target=current_target(), name="attn", **options)

    return export


@cache
def built(example):
    """As a library, since the stand-in driver works only in a Python process."""
    library = example.with_suffix(".so")
    flags = (*STRICT, "-pedantic", "-std=c99", "-O1", "-shared", "-fPIC", "-o", library)
    places = ("-isystem", driver.headers(), *([f"-L{driver.folder()}"] if EMULATED else []))
    execute(require_program("cc"), *flags, *places, example, "-l:libcuda.so.1", "-lm")
    return library


RUN_MAIN = """
import contextlib, ctypes, sys
from emulated_gpu import driver
words = (ctypes.c_char_p * {count})(*{words!r})
with driver.installed() if {emulated} else contextlib.nullcontext():
    sys.exit(ctypes.CDLL(words[0].decode()).main(len(words), words))
"""


def run_example(example, *arguments):
    words = [str(it).encode() for it in (built(example), *arguments)]
    script = RUN_MAIN.format(count=len(words), words=words, emulated=EMULATED)
    return run_script(script, PYTHONPATH=os.pathsep.join(sys.path))


def launch_as_described(files, scale, **arrays):
    """What a host in another language would do. Returns the first refusal, or else the result."""
    described, cuda = json.loads(files.launch.read_text()), ctypes.CDLL("libcuda.so.1")
    q, k, v = (arrays[name] for name in "qkv")
    out = np.full((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), np.nan, q.dtype).swapaxes(1, 2)
    tensors = {name: to_tensor(it) for name, it in (arrays | {"out": out}).items()}
    inputs = {"batch": q.shape[0], "heads": q.shape[1], "queries": q.shape[2], "mask": 0}
    inputs |= {"kv_heads": k.shape[1], "keys": k.shape[2], "scale": scale}
    for name, tensor in tensors.items():
        assert str(tensor.dtype) == f"torch.{described['dtypes'][name]}"
        batch, head, row, _ = tensor.stride()
        inputs[name] = tensor.data_ptr()
        inputs[f"{name}_strides"] = SimpleNamespace(batch=batch, head=head, row=row)

    def value(formula):
        return eval(formula.replace("/", "//").replace("&&", "and").replace("||", "or"), inputs)

    for requirement in described["requirements"]:
        if not value(requirement["formula"]):
            return requirement["message"]
    module, function, shared_bytes = ctypes.c_void_p(), ctypes.c_void_p(), described["shared_bytes"]
    image = files.launch.with_name(described["cubin"]).read_bytes()
    values = [C_TYPES[it["type"]](value(it["formula"])) for it in described["arguments"]]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = (*map(value, described["grid"]), *described["threads"], shared_bytes)
    assert not cuda.cuModuleLoadData(ctypes.byref(module), image)
    assert not cuda.cuModuleGetFunction(ctypes.byref(function), module, described["entry"].encode())
    assert not cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    assert not cuda.cuLaunchKernel(function, *sizes, None, addresses, None)
    return to_numpy(tensors["out"])


def check_as_described(files, q, k, v, *, scale, mask=None, causal=False):
    masks = {} if mask is None else {"mask": np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))}
    out = launch_as_described(files, scale, q=q, k=k, v=v, **masks)
    assert_accurate(out, exact_attention(q, k, v, scale=scale, mask=mask, causal=causal)[0])


@every_case_of_tract
def test_the_cases_of_tracts_launcher(
    exported, batch, heads, kv_heads, past, queries, size, hiding
):
    files, keys = exported(size, hiding), past + queries
    printed = run_example(files.example, files.cubin, batch, heads, kv_heads, queries, keys, 1)
    assert printed.startswith("relative error")
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    mask = normal((1, 1, queries, keys), "float16") if hiding == "mask" else None
    arrays = random_qkv(queries, keys, **sizes, dtype="float16")
    check_as_described(files, *arrays, scale=1.0, mask=mask, causal=hiding == "causal")


@pytest.mark.parametrize("leading", [(1, 1), (2, 1), (1, 4), (2, 4)], ids=str)
def test_masks_broadcast_over_full_and_tail_blocks(exported, leading):
    arrays = random_qkv(70, 91, batch=2, heads=4, kv_heads=2, head_size=128, dtype="float16")
    mask = random_mask((*leading, 70, 91), "float16")
    check_as_described(exported(128, "mask"), *arrays, scale=-0.1, mask=mask)


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_the_command_with_a_boolean_mask_odd_heads_and_any_strides(tmp_path, capsys):
    arguments = ["6x300x20x24x50xbf16", "--target", current_target(), "--causal", "--mask", "bool"]
    assert main(["export", "cuda", *arguments, "-o", str(tmp_path)]) == 0
    files = anyattn.workbench.CudaFiles(*map(Path, capsys.readouterr().out.splitlines()))
    assert set(files) == set(tmp_path.iterdir())
    sizes = {"batch": 2, "heads": 6, "kv_heads": 2, "head_size": 24, "value_size": 20}
    for queries, keys in ((1, 1), (63, 129), (65, 64), (130, 70), (3, 600), (3, 0)):
        q, k, v = random_qkv(queries, keys, **sizes, dtype="bfloat16")
        k = k.swapaxes(1, 2).copy().swapaxes(1, 2)
        mask = random_mask((2, 1, 1, keys) if queries == 3 else (queries, keys))
        check_as_described(files, q, k, v, scale=0.3, mask=mask, causal=True)


def test_what_the_kernel_was_not_compiled_for_is_refused(exported):
    files, (q, k, v) = exported(64, None), random_qkv(3, 5, head_size=65, dtype="float16")
    q, k, v = q[..., :64].copy(), k[..., :64], v[..., :64].copy()
    assert "k_strides.batch must be a multiple of 8" in launch_as_described(files, 1, q=q, k=k, v=v)
    assert "scale must be from 1e-30" in launch_as_described(files, -1, q=q, k=v, v=v)
    for arguments, message in (
        ((1, 1, 0, 4, 4), "kv_heads must be at least 1"),
        ((2**29, 2**29, 1, 2**29, 4), r"\(queries \+ 1\) must be at most"),
        ((1, 1, 1, 4, 4, "nan"), "scale must be from"),
    ):
        with pytest.raises(AssertionError, match=f"exit status 2\n.*{message}"):
            run_example(files.example, files.cubin, *arguments)


def test_the_example_loads_ptx_too_and_checks_its_numbers(exported):
    files = exported(64, "causal")
    assert run_example(files.example, files.ptx).startswith("relative error")
    wrong = files.example.with_name("wrong.c")
    wrong.write_text(files.example.read_text().replace("* d->scale", "* d->scale * 1.01"))
    with pytest.raises(AssertionError, match="exit status 1\nrelative error"):
        run_example(wrong, files.cubin)
    flags = (*STRICT, "-std=c++11", "-fsyntax-only", "-isystem", driver.headers(), "-xc++")
    execute(require_program("c++"), *flags, files.example)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("1x8x8x8x8xf16", "--target"),
        ("1x8x8x8x8xf16 --target gfx942", "must be one of sm_"),
        ("1x8x8x8x8xf64 --target sm_80", "float64"),
        ("1x8x8x2000x8xf16 --target sm_80", "head sizes above"),
        ("1x8x8x8x8xf16 --target sm_80 --name a(){}", "letters, digits"),
        ("1x8x8x8x8xf16 --target sm_80 --mask holes", "--mask"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    assert main(["export", "cuda", *arguments.split(), "-o", str(tmp_path / "new")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
