import pytest

from anyattn.runtime import workspace


@pytest.fixture(autouse=True)
def none_idle(monkeypatch):
    monkeypatch.setattr(workspace, "_idle", [])


@pytest.mark.parametrize("size", [0, 1, 3_000_001])
def test_a_workspace_is_aligned_and_large_enough(size):
    workspace.give_back(workspace.take(1))
    space = workspace.take(size)
    assert space.address % 4096 == 0
    assert len(space.bytes) >= space.size >= size


def test_a_workspace_is_reused_but_never_shared():
    first = workspace.take(1 << 20)
    workspace.give_back(first)
    assert workspace.take((1 << 20) + 4096) is first
    assert workspace.take(1) is not first


def test_idle_memory_is_bounded():
    workspace.give_back(workspace.take(1 << 27))
    assert not workspace._idle
    for space in [workspace.take(1) for _ in range(50)]:
        workspace.give_back(space)
    assert len(workspace._idle) <= 8
