"""The environment variables that give an API key. A server never starts open while one of them is set."""

import os

from tandem.cluster.errors import ConfigError

OWN = "TANDEM_API_KEY"
# This maps each variable of another server to that server and to the setting that it gives.
OTHERS = {
    "LLAMA_API_KEY": ("llama-server", "api_key"),
    "LLAMA_ARG_API_KEY_FILE": ("llama-server", "api_key_file"),
    "VLLM_API_KEY": ("vllm", "api_key"),
}


def take_key_settings(program: str | None, has_key_flag: bool) -> dict[str, str]:
    """Return the settings that the variables give, and remove the variables so that Ray's processes inherit none.

    Flags and Tandem's own variable take precedence. Next come the variables of the program on the command line.
    """
    own = os.environ.pop(OWN, None)
    given = {name: value for name in OTHERS if (value := os.environ.pop(name, ""))}
    if own is not None:
        return {"api_key": own}
    if has_key_flag:
        return {}
    given = {name: value for name, value in given.items() if OTHERS[name][0] == program} or given
    if len(set(given.values())) > 1:
        raise ConfigError(f"{' and '.join(given)} give different API keys, and a server has one; unset the others")
    if "," in given.get("LLAMA_API_KEY", ""):
        raise ConfigError("LLAMA_API_KEY must hold one key, not a list")
    return {OTHERS[name][1]: value for name, value in given.items()}


def refuse_key_variables(remedy: str) -> None:
    """Raise if a key variable is set. Call this before starting a keyless server that does not read them."""
    for name in (OWN, *OTHERS):
        if os.environ.get(name):
            raise ConfigError(f"{name} is set, but this server would have no API key; {remedy}")
