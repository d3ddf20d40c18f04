import pytest

from anyattn.bench import race, timing


@pytest.fixture
def single_call_turns(monkeypatch):
    monkeypatch.setattr(race, "time_turn", lambda call, share: timing.time_once(call))
