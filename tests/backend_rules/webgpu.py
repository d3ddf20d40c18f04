"""What the shared suites leave out on the "webgpu" back end."""

from gpu_runs import Rules

RULES = Rules("webgpu", lacks="any call in this release")
