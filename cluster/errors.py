"""Errors that are shown to the user as one message, without a traceback."""


class ConfigError(ValueError):
    """The settings are invalid, or Tandem does not support them."""


class StartFailed(RuntimeError):
    """Ray, Serve or a replica failed to start."""
