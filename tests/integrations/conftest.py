from types import SimpleNamespace

import pytest
from optional import require

import anyattn


@pytest.fixture
def calls(monkeypatch):
    """Registers with transformers, and records each call that reaches `anyattn.attention`."""
    torch = require("torch")
    require("transformers")
    from anyattn.integrations.transformers import _forward, register

    def record(q, k, v, **options):
        axis = options.get("layout", "bhsd").index("s")
        recorded.append(SimpleNamespace(queries=q.shape[axis], keys=k.shape[axis], **options))
        return anyattn.attention(q, k, v, **options)

    def forbidden(*args, **kwargs):
        pytest.fail("the work went to PyTorch's attention")

    recorded = []
    register()
    assert _forward.attention is anyattn.attention
    monkeypatch.setattr(_forward, "attention", record)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", forbidden)
    # On a busy machine, small operators spend most of their time waiting for a second thread.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield recorded
    torch.set_num_threads(threads)
