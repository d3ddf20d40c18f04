import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import anyattn

ANYATTN = [sys.executable, "-m", "anyattn"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and pipes")


def test_version(command):
    assert command("--version") == (0, f"anyattn {anyattn.__version__}\n", "")


@pytest.mark.parametrize("name", ["run", "info", "bench"])
def test_help(command, name):
    finished = command(name, "--help")
    assert finished.status == 0 and finished.out.startswith(f"usage: anyattn {name}")


def test_a_missing_or_unknown_command_lists_them(refusal):
    assert "bench" in refusal()
    assert "bench" in refusal("benchmark")


def test_info(command):
    anyattn.set_num_threads(7)
    finished = command("info")
    assert finished.status == 0
    assert finished.row("threads").startswith("7 ")
    assert os.environ["ANYATTN_CACHE_DIR"] in finished.row("cache")
    assert finished.row("back ends") == "cpu (default), reference, triton, webgpu, iree"
    assert f"numpy {np.__version__}" in finished.row("requires")


def test_a_bad_environment_variable_gets_one_line():
    environment = {**os.environ, "ANYATTN_NUM_THREADS": "many"}
    process = subprocess.run([*ANYATTN, "info"], env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1 and "ANYATTN_NUM_THREADS" in process.stderr


def test_only_the_core_dependencies_are_needed(qkv):
    np.savez("in.npz", **qkv)
    script = """
import sys
for name in "torch", "onnx", "onnxruntime", "openvino", "transformers":
    sys.modules[name] = None
from anyattn._cli import main
bench = ["bench", "--case", "tiny", "--peers", "--rounds", "1"]
sys.exit(main(["run", "in.npz", "--check"]) or main(["info"]) or main(bench))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (progress,) = process.stderr.splitlines()
    assert process.returncode == 0 and progress.startswith("[1/1] tiny")
    for peer in ("PyTorch", "ONNX Runtime", "OpenVINO"):
        assert f"{peer} is left out" in process.stdout


@posix_only
def test_a_closed_pipe_is_quiet_and_the_file_is_still_written(qkv):
    np.savez("in.npz", **qkv)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments = [*ANYATTN, "run", "in.npz", "-o", "out.npy"]
        process = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (141, b"")
    assert np.load("out.npy").shape == qkv["q"].shape


@posix_only
def test_ctrl_c_is_quiet():
    with subprocess.Popen(
        [*ANYATTN, "bench", "--case", "tiny", "--rounds", "300"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background jobs, CI's among them, inherit SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert errors.strip() in (b"", b"[1/1] tiny"), "only progress may be printed"
