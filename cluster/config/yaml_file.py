"""Reads YAML settings: Serve configs, and vLLM's `--config` file."""

from pathlib import Path
from typing import Any

import yaml

from tandem.cluster.errors import ConfigError


def read_yaml(path: str) -> Any:
    """Return the file's contents. An error gives a line's number but not its text, which could hold an API key."""
    try:
        return yaml.safe_load(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        read = (error.problem_mark and error.problem_mark.buffer) or ""
        pasted = "; replace its no-break spaces with plain ones" if "\N{NO-BREAK SPACE}" in read else ""
        raise ConfigError(f"{path} is not YAML: {line}{error.problem}{pasted}") from None
    except Exception as error:  # A bad date, number or tag raises the error of its Python type.
        raise ConfigError(f"cannot read {path} as YAML: {error}") from None
