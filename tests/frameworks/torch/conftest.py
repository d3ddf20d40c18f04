import pytest
from optional import require


@pytest.fixture(autouse=True)
def seeded_generator():
    require("torch").manual_seed(0)
