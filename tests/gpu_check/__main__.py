"""Runs the stages. Each writes its log as it goes, and one that fails does not stop the rest."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from backend_rules.triton import EMULATED

from gpu_check import MOST_PROCESSES

PYTHON = [sys.executable, "-u", "-m"]
SUITES = ["tests/conformance", "tests/expr", "tests/training"]
SANITIZED = [f"tests/backends/triton/test_{it}.py" for it in ("kernels", "careful")]
MATRIX_TESTS = ["tests/jit/test_amx.py", "tests/backends/cpu/test_bfloat16_products.py"]
KERNELS = "attend|join_splits|fill_padding|mask|gradients"
ON_CUDA = ("smoke", "benchmark", "conformance", "tiles", "sanitizer", "nccl")


def stages(out, rehearses=False):
    """Each is a list of commands."""
    pytest = [*PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    bench, on_gpu, workers = [*PYTHON, "anyattn", "bench"], PYTHON, MOST_PROCESSES
    # Without PyTorch's pool, the sanitizer knows where each tensor ends.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--kernel-name", f"regex={KERNELS}", "--tool"]
    sanitizers = [[*sanitizer, tool] for tool in ("memcheck", "racecheck", "synccheck")]
    if rehearses:
        pytest += ["-p", "gpu_check.rehearsal"]
        bench, workers = [*PYTHON, "gpu_check.rehearsal", "bench"], 1
        on_gpu = [*PYTHON, "emulated_gpu", *PYTHON]
        sanitizers = [[]]  # It needs the real driver.
    in_parallel = [*pytest, "--numprocesses", "auto", "--maxprocesses", workers]
    return {
        "smoke": [[*in_parallel, "tests/backends/triton", "-k", "not test_compiles"]],
        "benchmark": [
            [*PYTHON, "gpu_check.host_time"],
            [*bench, "--suite", "gpu", "--rounds", "3", "--csv", out / "gpu.csv"],
        ],
        "conformance": [[*in_parallel, "-k", "triton", *SUITES]],
        "tiles": [[*on_gpu, "gpu_check.tiles", out / "tiles.csv"]],
        "sanitizer": [[*tool, *pytest, *SANITIZED] for tool in sanitizers],
        "webgpu": [
            [*in_parallel, "-k", "webgpu and not valid_wgsl", "tests/backends/webgpu", *SUITES]
        ],
        "nccl": [[*on_gpu, "gpu_check.one_rank", "gloo" if rehearses else "nccl"]],
        "cpu": [
            [*pytest, "-rs", *MATRIX_TESTS],
            [*bench, "--suite", "models", "--peers", "--rounds", "3", "--csv", out / "cpu.csv"],
        ],
    }


def run(command, log, seconds):
    """Says how it went, or None if well."""
    command = list(map(str, command))
    print("$", *command, file=log, flush=True)
    process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        return f"exit status {process.returncode}" if process.wait(seconds) else None
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # So that pytest lists what has failed so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main():
    names = list(stages(Path()))
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=290, help="the most for one stage")
    parser.add_argument(
        "--rehearse", action="store_true", help="each stage's smallest form, on an emulated GPU"
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(names))
    given = parser.parse_args()
    if unknown := set(given.stages) - set(names):
        parser.error(f"{unknown.pop()} is no stage; choose from {', '.join(names)}")
    if given.rehearse and not EMULATED:
        parser.error("this machine has a GPU, so leave out --rehearse")
    if EMULATED and not given.rehearse and set(given.stages or names) & set(ON_CUDA):
        parser.error("no NVIDIA or AMD driver was found; --rehearse runs without one")
    given.out.mkdir(parents=True, exist_ok=True)
    # Or each run of pytest would compile the same kernels again.
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.abspath("build/gpu-triton-cache"))
    has_failed = False
    for name in given.stages or names:
        start, faults = time.monotonic(), []
        with open(given.out / f"{name}.log", "w") as log:
            for command in stages(given.out, given.rehearse)[name]:
                faults.append(run(command, log, max(start + given.seconds - time.monotonic(), 0)))
        outcome = ", ".join(filter(None, faults))
        print(f"{name}: {outcome or 'passed'}, {time.monotonic() - start:.0f} s", flush=True)
        has_failed |= bool(outcome)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
