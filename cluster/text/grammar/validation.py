"""Tries a grammar in a process of its own, before the engine is given it.

A small schema can overflow llguidance's stack, through a chain of references, or keep it busy for minutes. The trial
has less stack than the engine, and little time. This file is also that process's script, so it imports nothing of ours.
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
_LONGEST_CAUSE = 300


@functools.lru_cache(maxsize=64)
def fault_in(grammar: str) -> str:
    """Empty if there is none."""
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    if trial.returncode > 0:
        raise RuntimeError(f"the trial of a grammar could not run: {trial.stderr.decode(errors='replace')}")
    if trial.returncode == -signal.SIGXCPU:
        return f"it takes more than {MAX_CPU_SECONDS} seconds to compile"
    return "it is too intricate to compile" if trial.returncode else trial.stdout.decode()


def _main() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    def compile_it() -> None:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        errors.append(matcher.get_error())

    grammar = sys.stdin.buffer.read().decode()
    errors: list[str] = []
    for kind, most in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, MAX_CPU_SECONDS)]:
        resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=compile_it)
    thread.start()
    thread.join()
    sys.stdout.buffer.write(_plainly(errors[0]).encode())


def _plainly(error: str) -> str:
    """Without llguidance's excerpt of the grammar, which the client never saw."""
    if error.startswith("NoExtension"):
        return "nothing satisfies it"
    if "coerce_one_of" in error:  # an option that a client cannot set
        return "the branches of a `oneOf` may overlap; use `anyOf`"
    cause = re.split(r"\n *\d+ \|", error)[0]
    return " ".join(re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", cause).split())[:_LONGEST_CAUSE]


if __name__ == "__main__":
    _main()
