"""The smallest forms of the stages: a plugin for pytest, and `anyattn` with tiny suites."""

import sys
from contextlib import nullcontext
from dataclasses import replace

import emulated_gpu
import pytest

from anyattn._cli import main
from anyattn._problem.cases import FLASH_ATTENTION, PYTORCH
from anyattn.workbench._bench.suites import SUITES


@pytest.hookimpl(trylast=True)  # After -k has chosen.
def pytest_collection_modifyitems(items):
    del items[1:]


def small(case, **changes):
    """Of its peers it keeps those that need no real GPU and no compilation."""
    sizes = {"batch": 1, "heads": 2, "kv_heads": 2, "keys": 40, "head_size": 16, "value_size": 16}
    rivals = tuple({FLASH_ATTENTION, PYTORCH} & set(case.rivals))
    return replace(case, **sizes, queries=min(case.queries, 40), rivals=rivals, **changes)


if __name__ == "__main__":
    name = sys.argv[sys.argv.index("--suite") + 1]
    SUITES[name] = SUITES[name]._replace(cases=(small(SUITES[name].cases[0]),), fresh_groups=())
    with emulated_gpu.installed() if name == "gpu" else nullcontext():
        sys.exit(main())
