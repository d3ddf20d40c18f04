"""Validates WGSL with Tint, Chrome's compiler. It holds to the specification where wgpu is lax."""

import os
from functools import cache
from unittest import mock

from optional import require


@cache
def _device():
    with mock.patch.dict(os.environ, WGPU_BACKEND_TYPE="Null"):  # It needs no driver.
        adapter = require("wgpudawn").gpu.request_adapter_sync()
    return adapter.request_device_sync(required_features=["shader-f16", "subgroups"])


@cache
def validate(source):
    """Raises `wgpudawn.GPUValidationError`, with Tint's message."""
    _device().create_shader_module(code=source)
