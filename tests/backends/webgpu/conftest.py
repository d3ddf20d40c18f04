"""lavapipe takes about a second for each kernel, so these tests share their dtypes and options."""

import pytest
from backend_rules.webgpu import require_adapter

from anyattn._backends import dispatch


@pytest.fixture
def device():
    return require_adapter()


@pytest.fixture
def limit(device, monkeypatch):
    """Gives the adapter fewer features or lower limits, and fails a dispatch that passes them.

    Returns the list that collects each dispatch's kernel and grid.
    """
    dispatches, real = [], device.dispatch

    def checked(kernel, bindings, arguments, grid):
        assert max(grid) <= device.target.workgroups
        assert all(bindings[it.name].size <= device.target.binding_bytes for it in kernel.buffers)
        dispatches.append((kernel, grid))
        real(kernel, bindings, arguments, grid)

    def apply(**limits):
        monkeypatch.setattr(device, "target", device.target._replace(**limits))
        dispatch.prepare.cache_clear()
        return dispatches

    monkeypatch.setattr(device, "dispatch", checked)
    yield apply
    dispatch.prepare.cache_clear()
