"""Errors that are shown to the user as one message, without a traceback."""


class ConfigError(ValueError):
    """The settings are invalid, or Tandem does not support them."""


class StartFailed(RuntimeError):
    """Ray, Serve or a replica failed to start."""


class NoRoom(RuntimeError):
    """A model fits its devices, but not beside these loaded models."""

    def __init__(self, models: list[str]) -> None:
        super().__init__(f"there is no room beside {', '.join(models)}")
        self.models = models
