"""Plans, reports and errors."""

import dataclasses
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from optional import require
from support import random_qkv

import anyattn
from anyattn import Tiles
from anyattn._api import prepare
from anyattn._backends import dispatch, webgpu
from anyattn._backends.webgpu import device as devices
from anyattn._backends.webgpu.targets import NAMED
from anyattn._core.arrays import Form
from anyattn._core.dtypes import FLOAT16

ELEMENT_BYTES = {"vec4f": 16, "vec4u": 16, "vec4<f32>": 16, "vec4<f16>": 8, "atomic<i32>": 4}


def report(target=None, tiles=None, queries=100, options=None, **sizes):
    call = prepare(*random_qkv(queries, 8, **sizes), backend="reference", **options or {})
    return webgpu.inspect(call.problem, tiles or Tiles(), target)


def declared_bytes(source):
    """Adds up the workgroup variables of the WGSL itself."""
    constants = {}
    for name, value in re.findall(r"^const (\w+) = ([\w +*/]+);", source, re.M):
        constants[name] = eval(value, {}, constants)
    for name, meaning in re.findall(r"^alias (\w+) = (\w+);", source, re.M):
        source = source.replace(f"<{name}>", f"<{meaning}>")
    found = re.findall(r"^var<workgroup> \w+: (?:array<)?([\w<>]+)(?:, (.+)>)?;", source, re.M)
    sizes = [ELEMENT_BYTES[element] * eval(count or "1", {}, constants) for element, count in found]
    return sum(size + -size % 16 for size in sizes)


@pytest.mark.parametrize("target", ["baseline", "laptop"])
@pytest.mark.parametrize("tiles", [Tiles(), Tiles(8192, 8192), Tiles(3, 8192)], ids=str)
def test_every_kernel_fits_the_workgroup_storage(target, tiles):
    sizes = [(1, 1), (64, 64), (127, 128), (256, 256), (256, 3), (3, 255)]
    for (size, value_size), dtype in itertools.product(sizes, ["float32", "float16"]):
        options = {"mask": np.ones(8, bool)}
        found = report(
            target, tiles, 100, options, head_size=size, value_size=value_size, dtype=dtype
        )
        assert declared_bytes(found.code["wgsl"]) == found.shared_bytes
        assert found.shared_bytes <= NAMED[target].workgroup_bytes
        assert int(found.plan["threads"]) <= NAMED[target].workgroup_threads


def test_features_are_used_only_where_offered(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    for target, offered in (("baseline", False), ("laptop", True)):
        source = report(target, dtype="float16").code["wgsl"]
        assert ("enable f16;" in source, "subgroupShuffleXor" in source) == (offered, offered)


@pytest.mark.parametrize(("queries", "kernel"), [(1, "decode"), (4, "decode"), (5, "prefill")])
def test_few_rows_in_a_group_of_heads_decode(queries, kernel):
    assert report(queries=queries, heads=8, kv_heads=2).kernel == kernel


@pytest.mark.parametrize(
    ("sizes", "widths"),
    [
        ({"head_size": 64}, "q 4, k 4, v 4, mask 4, out 4"),
        (
            {"head_size": 64, "dtype": "float16", "kv_dtype": "int8"},
            "q 8, k 16, v 16, mask 4, out 8",
        ),
        ({"head_size": 12, "value_size": 6, "dtype": "bfloat16"}, "q 4, k 4, v 2, mask 4, out 2"),
        ({"head_size": 7}, "q 1, k 1, v 1, mask 4, out 1"),
    ],
)
def test_each_tensor_has_its_own_vector_width(sizes, widths):
    assert report(options={"mask": np.ones(8, bool)}, **sizes).plan["vector widths"] == widths


def test_an_unknown_target():
    with pytest.raises(anyattn.InputError, match="baseline or laptop or lavapipe"):
        report("sm_90")


@pytest.mark.parametrize(
    ("sizes", "message"), [({"dtype": "float64"}, "float64"), ({"value_size": 257}, "above 256")]
)
def test_what_is_missing_is_refused(sizes, message):
    with pytest.raises(anyattn.UnsupportedError, match=f'"webgpu" back end .* {message}'):
        anyattn.attention(*random_qkv(4, 9, **sizes), backend="webgpu")


@pytest.fixture
def unopened(monkeypatch):
    monkeypatch.setattr(devices, "_opened", [])
    dispatch.prepare.cache_clear()


def test_without_wgpu_the_error_names_the_extra(unopened, monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    for action in (devices.the_device, lambda: prepare(*random_qkv(4, 9), backend="webgpu")):
        with pytest.raises(anyattn.UnsupportedError, match=r"anyattn\[webgpu\]"):
            action()


def test_without_an_adapter_the_error_names_the_drivers(unopened, monkeypatch):
    require("wgpu")
    monkeypatch.setenv("WGPUPY_WGPU_ADAPTER_NAME", "no such adapter")
    with pytest.raises(anyattn.UnsupportedError, match="mesa-vulkan-drivers"):
        anyattn.attention(*random_qkv(4, 9), backend="webgpu")


FORKING = """
import os, sys, anyattn
x = anyattn.webgpu.zeros(4)
if not os.fork():
    try:
        x.numpy()
    except anyattn.UnsupportedError as error:
        print(error)
    sys.exit()
print(os.wait()[1], x.numpy())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely with threads")
def test_a_forked_child_is_refused_and_exits_cleanly(device):
    printed = subprocess.check_output([sys.executable, "-c", FORKING], text=True, timeout=120)
    assert printed.endswith('with "spawn"\n0 [0. 0. 0. 0.]\n')


def test_a_reports_values_line_up_after_a_long_label():
    plan = {"a label of over fifteen letters": "value"}
    text = str(dataclasses.replace(report(), plan=plan))
    assert text.startswith(f"{'backend':<31} webgpu")
    assert "a label of over fifteen letters value" in text


@pytest.mark.parametrize(
    ("shape", "strides", "width"),
    [
        ((5, 64), (128, 2), 8),
        ((5, 12), (32, 2), 4),
        ((5, 64), (132, 2), 2),
        ((5, 64), (-136, 2), 4),
        ((1, 64), (2, 2), 8),
        ((5, 64), (0, 2), 8),
        ((5, 64), (129, 2), 1),
        ((5, 64), (256, 4), 1),
    ],
)
def test_an_aligned_width_divides_the_row_and_the_strides(shape, strides, width):
    assert Form(FLOAT16, shape, strides).vector_width(8, aligned=True) == width
