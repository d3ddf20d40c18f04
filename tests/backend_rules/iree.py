"""What the shared suites leave out on the "iree" back end."""

from gpu_runs import Rules

RULES = Rules("iree", lacks="any call in this release")
