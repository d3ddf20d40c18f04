import pytest

from anyattn.workbench._bench import limits, race, timing


@pytest.fixture
def single_call_turns(monkeypatch):
    monkeypatch.setattr(race, "time_turn", lambda call, share: timing.time_once(call))


@pytest.fixture
def known_limits(monkeypatch):
    """200 GFLOP/s, 80 GB/s for small reads, and 30 GB/s from memory."""
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    monkeypatch.setattr(limits, "fma_peak", lambda share, products: 200e9 * products.depth)
    monkeypatch.setattr(limits, "read_bandwidth", lambda size, share=1: 80e9)
    monkeypatch.setattr(limits, "memory_bandwidth", lambda: 30e9)
