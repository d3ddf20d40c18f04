"""Runs a command whose Python processes all see the emulated GPUs."""

import os
import subprocess
import sys
from pathlib import Path

from emulated_gpu import driver

here = Path(__file__).resolve().parent
paths = filter(None, (here / "startup", here.parent, os.environ.get("PYTHONPATH")))
environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), driver.BUILT_IN: driver.folder()}
sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment))
