"""Errors whose message is complete, and meant for the user."""


class ConfigError(ValueError):
    """The settings cannot be served."""


class StartFailed(RuntimeError):
    """Something that should have started did not."""
