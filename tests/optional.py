"""Optional tools: a test skips without them on a user's machine, and fails in CI."""

import importlib
import os
import shutil

import pytest


def require(module):
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def require_program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
