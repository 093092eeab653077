"""Compiles a grammar in a child process, before the engine is given it.

A small schema can overflow llguidance's stack through a chain of references, or keep it busy for minutes. The child has
a smaller stack than the engine, and a CPU limit. This file is also the child's script, so it imports nothing from
Tandem.
"""

import functools
import re
import resource
import signal
import subprocess
import sys
import threading

MAX_CPU_SECONDS = 2

_STACK_BYTES = 2**20
_MAX_ERROR_LENGTH = 300


@functools.lru_cache(maxsize=64)
def grammar_error(grammar: str) -> str:
    """Return the reason why a grammar cannot be used, or "" if it can."""
    child = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    if child.returncode > 0:
        raise RuntimeError(f"the process that validates grammars failed: {child.stderr.decode(errors='replace')}")
    if child.returncode == -signal.SIGXCPU:
        return f"it takes more than {MAX_CPU_SECONDS} seconds to compile"
    return "it is too intricate to compile" if child.returncode else child.stdout.decode()


def _main() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    def compile_it() -> None:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        errors.append(matcher.get_error())

    grammar = sys.stdin.buffer.read().decode()
    errors: list[str] = []
    for kind, limit in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, MAX_CPU_SECONDS)]:
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=compile_it)
    thread.start()
    thread.join()
    sys.stdout.buffer.write(_client_message(errors[0]).encode())


def _client_message(error: str) -> str:
    """Reword llguidance's error, and drop its excerpt of the grammar, which the client never saw."""
    if error.startswith("NoExtension"):
        return "nothing satisfies it"
    if "coerce_one_of" in error:  # llguidance suggests an option that a client cannot set.
        return "the branches of a `oneOf` may overlap; use `anyOf`"
    cause = re.split(r"\n *\d+ \|", error)[0]
    return " ".join(re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", cause).split())[:_MAX_ERROR_LENGTH]


if __name__ == "__main__":
    _main()
