"""Runs the stages. Each writes its log as it goes, and one that fails does not stop the rest."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PYTHON = [sys.executable, "-u", "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
IN_PARALLEL = [*PYTEST, "--numprocesses", "auto"]
SUITES = ["tests/conformance", "tests/expr", "tests/training"]
SANITIZED = [f"tests/backends/triton/test_{it}.py" for it in ("kernels", "careful")]


def stages(out):
    """Each is a list of commands."""
    bench = [*PYTHON, "anyattn", "bench", "--rounds", "3", "--suite"]
    # Without PyTorch's pool, the sanitizer knows where each tensor ends.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--kernel-name", "regex=attend|gradients|mask|join"]
    return {
        "smoke": [[*IN_PARALLEL, "tests/backends/triton", "-k", "not test_compiles"]],
        "benchmark": [
            [*PYTHON, "gpu_check.host_time"],
            [*bench, "gpu", "--csv", out / "gpu.csv"],
        ],
        "conformance": [[*IN_PARALLEL, "-k", "triton", *SUITES]],
        "tiles": [[*PYTHON, "gpu_check.tiles", out / "tiles.csv"]],
        "sanitizer": [
            [*sanitizer, "--tool", tool, *PYTEST, *SANITIZED]
            for tool in ("memcheck", "racecheck", "synccheck")
        ],
        "webgpu": [
            [*IN_PARALLEL, "-k", "webgpu and not valid_wgsl", "tests/backends/webgpu", *SUITES]
        ],
        "nccl": [[*PYTHON, "gpu_check.one_rank"]],
        "cpu": [
            [
                *PYTEST,
                "-rs",
                "tests/jit/test_amx.py",
                "tests/backends/cpu/test_bfloat16_products.py",
            ],
            [*bench, "models", "--peers", "--csv", out / "cpu.csv"],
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
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(names))
    given = parser.parse_args()
    if unknown := set(given.stages) - set(names):
        parser.error(f"{unknown.pop()} is no stage; choose from {', '.join(names)}")
    given.out.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for name in given.stages or names:
        start, faults = time.monotonic(), []
        with open(given.out / f"{name}.log", "w") as log:
            for command in stages(given.out)[name]:
                faults.append(run(command, log, max(start + given.seconds - time.monotonic(), 0)))
        outcome = ", ".join(filter(None, faults))
        print(f"{name}: {outcome or 'passed'}, {time.monotonic() - start:.0f} s", flush=True)
        has_failed |= bool(outcome)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
