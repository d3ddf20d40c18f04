"""Runs a test's body in a new interpreter, where it may crash, hang or change the process."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HANG_SECONDS = 120

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX system")

_CALL = """
import importlib.util, sys
sys.path.insert(0, {tests!r})
spec = importlib.util.spec_from_file_location("isolated", {file!r})
module = sys.modules["isolated"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
module.{name}(*{arguments!r})
"""


def run_script(source, **environment):
    """Returns what the script printed. It must exit with 0."""
    process = subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", source],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(timeout=HANG_SECONDS)
    except BaseException:
        if os.name == "posix":  # Children that it forked go too.
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.communicate()
        raise
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}{errors}"
    return output.strip()


def run_isolated(function, *arguments, **environment):
    """Calls a top-level function of a test module, with literal arguments."""
    place = {"tests": str(Path(__file__).parent), "file": inspect.getfile(function)}
    source = _CALL.format(**place, name=function.__name__, arguments=arguments)
    return run_script(source, **environment)
