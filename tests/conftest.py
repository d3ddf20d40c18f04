import gc
import os
import tempfile

import gpu_runs
import pytest
import shared_functions
from backend_rules.triton import using_gpu

import anyattn

# Set before collection, so that no test or subprocess touches the user's own cache.
# Parallel workers inherit the folder, and so share their kernels.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="anyattn-tests-")
    os.environ["ANYATTN_CACHE_DIR"] = _cache.name
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(_cache.name, "triton"))
os.environ.pop("ANYATTN_NUM_THREADS", None)

# Inductor would start a pool of processes, and compile a trial program for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

TOOLCHAIN_TESTS = (
    *(f"tests/backends/{name}/" for name in ("triton", "webgpu", "iree")),
    *(f"tests/workbench/export/test_{name}.py" for name in ("cuda", "mlir", "wgsl")),
    "tests/integrations/test_max.py",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "every_case: the slow back ends run all its cases, in full")
    config.addinivalue_line("markers", "toolchain: it compiles with Triton, WebGPU, IREE or MAX")
    if not gpu_runs.TEST_ALL:
        shared_functions.start()


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(config, items):
    gpu_runs.deselect(config, items)
    for item in items:
        is_named = item.nodeid.startswith(TOOLCHAIN_TESTS)
        if is_named or gpu_runs.rules_of(item) or "gpu" in item.fixturenames:
            item.add_marker("toolchain")


def pytest_collection_finish():
    gc.freeze()  # Every full collection would visit the tests and the frameworks again.


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with gpu_runs.in_full(pyfuncitem), gpu_runs.expecting_rejections():
        return (yield)


@pytest.fixture(autouse=True)
def rules_of_the_back_end(request, monkeypatch):
    with gpu_runs.route_calls(monkeypatch, request.node):
        yield


@pytest.fixture
def gpu(request):
    """Makes `"cuda"` a GPU, real or emulated. An indirect parameter picks its architecture."""
    with using_gpu(getattr(request, "param", "sm_90")):
        yield


@pytest.fixture(autouse=True)
def default_threads():
    yield
    anyattn.set_num_threads(None)
