"""The settings that choose among several models, unload idle ones, and log requests."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationInfo, field_validator, model_validator

from tandem.cluster.config.fields import AbsolutePath, Aliases, PathText
from tandem.cluster.errors import ConfigError
from tandem.kernels.runtime.folders import make_private

_SOURCES = ("models_dir", "models_preset")


def _idle_seconds(seconds: float | None) -> float | None:
    if seconds is not None and seconds <= 0 and seconds != -1:
        raise ValueError("it should be above 0, or -1 for never")
    return None if seconds == -1 else seconds


class ServingSettings(BaseModel):
    models_dir: PathText | None = Field(None, description="serve every model in this folder; a request names one")
    models_preset: PathText | None = Field(None, description="llama.cpp's INI file of models and their flags")
    models_max: int = Field(4, ge=0, description="the most models that are loaded at once; 0 is no limit (default: 4)")
    no_models_autoload: bool = Field(False, description="load a model only on POST /models/load, not on a request")
    sleep_idle_seconds: Annotated[
        Annotated[float, Field(allow_inf_nan=False)] | None, AfterValidator(_idle_seconds)
    ] = Field(None, description="unload a model that has been idle this long, until its next request (default: never)")
    log_file: AbsolutePath | None = Field(None, description="append each request's log line to this file too")
    log_jsonl: bool = Field(False, description="write each request's log line as JSON")
    log_disable: Annotated[bool, Aliases("--disable-uvicorn-access-log")] = Field(
        False, description="log no requests, except to --log-file"
    )
    enable_log_requests: bool = Field(False, description="put each request's prompt in its log line")
    max_log_len: Annotated[int, Field(ge=0)] | None = Field(
        None, description="the most characters of a prompt that a log line holds (default: all)"
    )
    log_prompts_dir: AbsolutePath | None = Field(None, description="write each prompt to a file in this folder")

    @property
    def has_several_models(self) -> bool:
        return bool(self.models_dir or self.models_preset)

    def check_log_files(self) -> None:
        """Create the log file and the prompts' folder, for the user alone, or raise ConfigError."""
        try:
            if self.log_file:
                make_private(Path(self.log_file).parent)
                os.close(os.open(self.log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600))
            if self.log_prompts_dir:
                make_private(Path(self.log_prompts_dir))
                tempfile.TemporaryFile(dir=self.log_prompts_dir).close()
        except OSError as error:
            raise ConfigError(f"cannot write the log to {error.filename}: {error.strerror}") from None

    @model_validator(mode="before")
    @classmethod
    def _model_is_optional(cls, settings: Any) -> Any:
        has_source = isinstance(settings, Mapping) and any(map(settings.get, _SOURCES))
        return {"model": "", **settings} if has_source else settings

    @field_validator("model", mode="wrap", check_fields=False)
    @classmethod
    def _one_model_or_several(cls, value: Any, validate: Callable[[Any], str], info: ValidationInfo) -> str:
        """With several models, `model` is empty."""
        if not any(map(info.data.get, _SOURCES)):
            return validate(value)
        if value != "":
            raise ValueError("it cannot be given with --models-dir or --models-preset; add the model to those")
        return ""

    @model_validator(mode="after")
    def _check_several_models(self) -> Self:
        given = dict(self)
        if self.has_several_models and given["replicas"] > 1:
            raise ValueError("--replicas copies one model, so it cannot be given with --models-dir or --models-preset")
        if self.has_several_models and given["alias"]:
            raise ValueError("--alias names one model; with several, put `alias` in its section of --models-preset")
        return self
