"""The operator for `onnx.reference.ReferenceEvaluator`."""

from __future__ import annotations

from typing import Any

from anyattn.integrations.onnx._function import attention

try:
    from onnx.reference.op_run import OpRun
except ImportError as error:
    raise ImportError(
        f'this operator needs onnx ({error}); install it with: pip install "anyattn[onnx]"'
    ) from error


class Attention(OpRun):
    """Pass it as `ReferenceEvaluator(model, new_ops=[Attention])`, which goes by its name."""

    op_domain = ""

    def _run(self, *inputs: Any, qk_matmul_output_mode: int = 0, **attributes: Any) -> Any:
        # The attribute has a default, so only the node's outputs say whether scores are wanted.
        wants_scores = any(self.output[3:])
        mode = qk_matmul_output_mode if wants_scores else None
        # Before onnx 1.24, a result without a name takes the place of every omitted input.
        given = [value if name else None for name, value in zip(self.input, inputs, strict=False)]
        results = attention(*given, qk_matmul_output_mode=mode, **attributes)
        return results[: 1 + max((at for at, name in enumerate(self.output) if name), default=0)]
