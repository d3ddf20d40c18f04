"""What the shared suites leave out on the "iree" back end."""

from gpu_runs import Rules
from optional import require

RULES = Rules(
    "iree",
    lacks="float64|head sizes above 256|score_mod|kv_indices|dropout|gradients",
    set_up=lambda monkeypatch: [require(f"iree.{part}") for part in ("compiler", "runtime")],
)
