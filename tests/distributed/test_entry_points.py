import os
import socket
import subprocess
import sys
from pathlib import Path

from distributed.cluster import needs_loopback
from optional import require
from processes import HANG_SECONDS, run_script

EXAMPLE = Path(__file__).parents[2] / "examples" / "ring_attention.py"


def test_pytorch_is_imported_only_when_the_module_is_used():
    require("torch")
    run_script(
        "import sys, anyattn\n"
        "from anyattn import *\n"
        "assert not hasattr(anyattn, 'distribute') and 'torch' not in sys.modules\n"
        "assert callable(anyattn.distributed.ring_attention)"
    )


@needs_loopback
def test_the_example_runs_under_torchrun():
    require("torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with subprocess.Popen(
        [*torchrun, *address, EXAMPLE, "--tokens=301"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=HANG_SECONDS)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert process.returncode == 0, output
    assert output.count("matches one process") == 3, output
