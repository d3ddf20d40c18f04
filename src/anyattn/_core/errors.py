"""The two errors that a call can raise on purpose."""


class InputError(ValueError):
    """An argument is wrong. The message names it, what it got and what would do."""


class UnsupportedError(NotImplementedError):
    """A valid request that the chosen back end cannot serve."""
