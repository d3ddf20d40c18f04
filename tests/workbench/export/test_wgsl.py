"""Exported shaders, launched from their two files by a host that knows nothing of anyattn."""

import json

import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow types.
import numpy as np
import pytest
import tint
from backend_rules.webgpu import require_adapter
from optional import require
from support import assert_accurate, exact_attention, random_mask, random_qkv

from anyattn import InputError, Tiles, UnsupportedError
from anyattn._backends.webgpu.targets import NAMED
from anyattn._cli import main
from anyattn.workbench import export_wgsl


@pytest.fixture(scope="module")
def device():
    """With no feature, and only the limits that WebGPU guarantees."""
    require_adapter()
    limits = {
        "max-storage-buffers-per-shader-stage": 8,
        "max-compute-workgroup-storage-size": 16384,
    }
    return require("wgpu").gpu.request_adapter_sync().request_device_sync(required_limits=limits)


def launched(device, path, **inputs):
    launch = json.loads(path.read_text())
    source = path.with_name(launch["shader"]).read_text()
    tint.validate(source)
    module, buffers = device.create_shader_module(code=source), {}
    for name, it in launch["buffers"].items():
        if it["role"] == "input":
            assert (inputs[name].dtype, inputs[name].shape) == (it["dtype"], tuple(it["shape"]))
        data = inputs.get(name, np.array(it.get("words", []), "<u4")).tobytes()
        buffers[name] = device.create_buffer_with_data(
            data=data.ljust(it["bytes"], b"\xff"), usage="STORAGE|COPY_SRC"
        )
    pipelines = {
        name: device.create_compute_pipeline(
            layout="auto", compute={"module": module, "entry_point": name}
        )
        for name in launch["workgroup_sizes"]
    }
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    for step in launch["dispatches"]:
        words, pipeline = np.array(step["arguments"], "<u4"), pipelines[step["entry_point"]]
        uniform = device.create_buffer_with_data(data=words, usage="UNIFORM")
        entries = [{"binding": 0, "resource": {"buffer": uniform}}]
        for it in step["bindings"]:
            span = {"buffer": buffers[it["buffer"]], "offset": it["offset"], "size": it["size"]}
            entries.append({"binding": it["binding"], "resource": span})
        layout = pipeline.get_bind_group_layout(0)
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
        compute.dispatch_workgroups(*step["workgroups"])
    compute.end()
    device.queue.submit([encoder.finish()])
    out = launch["buffers"]["out"]
    data = device.queue.read_buffer(buffers["out"])
    return np.frombuffer(data, out["dtype"], np.prod(out["shape"])).reshape(out["shape"])


def test_prefill_with_a_mask_and_grouped_heads(device, tmp_path):
    flags = "--heads 4 --kv-heads 2 --causal --mask bool --mask-axes bqk --scale 0.3"
    assert main(["export", "wgsl", "8x70x6x12x81xbf16", "-o", str(tmp_path), *flags.split()]) == 0
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": 12, "value_size": 6}
    q, k, v = random_qkv(70, 81, dtype="bfloat16", **sizes)
    mask, path = random_mask((2, 1, 70, 81)), tmp_path / "attention_8x70x6x12x81xbf16.json"
    out = launched(device, path, q=q, k=k, v=v, mask=mask)
    assert_accurate(out, exact_attention(q, k, v, causal=True, mask=mask, scale=0.3)[0])
    buffers = json.loads(path.read_text())["buffers"]
    widths = {name: it["vector_width"] for name, it in buffers.items() if "dtype" in it}
    assert widths == {"q": 4, "k": 4, "v": 2, "mask": 1, "out": 2}


def test_a_decode_step_that_takes_many_dispatches(device, tmp_path, monkeypatch):
    small = NAMED["baseline"]._replace(binding_bytes=16384, tiles_at_once=1)
    monkeypatch.setitem(NAMED, "baseline", small)
    path = export_wgsl("6x2x7x8x900xf16", tmp_path, heads=3, mask="additive").launch
    q, k, v = random_qkv(2, 900, batch=2, heads=3, value_size=7, dtype="float16")
    mask = random_mask((1, 1, 2, 900), "float32")
    out = launched(device, path, q=q, k=k, v=v, mask=mask)
    assert_accurate(out, exact_attention(q, k, v, mask=mask)[0])
    launch = json.loads(path.read_text())
    steps = [it["entry_point"] for it in launch["dispatches"]]
    assert launch["kernel"] == "decode" and steps.count("attend") > steps.count("finish") > 1
    assert launch["required_limits"]["maxStorageBufferBindingSize"] <= 16384


def test_the_target_decides_the_features_and_lengths_leave_the_shader_alone(tmp_path):
    shader, launch = export_wgsl("2x100x64x64x77xf16", tmp_path, target="laptop")
    assert json.loads(launch.read_text())["required_features"] == ["shader-f16", "subgroups"]
    tint.validate(shader.read_text())
    other = export_wgsl("20x4096x64x64x4096xf16", tmp_path, target="laptop").shader
    assert other != shader and other.read_text() == shader.read_text()
    plain = json.loads(export_wgsl("2x99x8x8x9xf16", tmp_path, tiles=Tiles(8, 16))[1].read_text())
    assert (plain["required_features"], plain["tiles"]) == ([], {"block_q": 8, "block_kv": 16})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm_90"}, "baseline or laptop"),
        ({"target": []}, "must be a name"),
        ({"tiles": (8, 8)}, "anyattn.Tiles"),
        ({"mask_axes": "bqk"}, "without a mask"),
        ({"scale": float("inf")}, "finite"),
        ({"directory": 3}, "must be a path"),
        ({"problem": "1x8x8x8x8xf64"}, "float64"),
        ({"problem": "1x8x8x300x8xf32"}, "above 256"),
        ({"problem": "9999x99999x8x8x99999xf32"}, "takes up to"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, options, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        export_wgsl(**{"problem": "1x8x8x8x8xf32", "directory": tmp_path / "new", **options})
    assert not list(tmp_path.iterdir())
