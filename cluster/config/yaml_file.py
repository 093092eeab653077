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


def keys_with_anchors(path: str) -> set[str]:
    """Return the top-level keys whose values define a YAML anchor, as in `x-common: &args`."""
    data = Path(path).expanduser().read_bytes()
    anchors = [token.start_mark.index for token in yaml.scan(data) if isinstance(token, yaml.AnchorToken)]
    entries = yaml.compose(data).value if anchors else []
    return {key.value for key, value in entries for at in anchors if key.end_mark.index <= at < value.end_mark.index}
