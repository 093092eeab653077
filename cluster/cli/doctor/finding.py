"""The result of one check, and its format in the report."""

import textwrap
from dataclasses import dataclass
from typing import Literal

_INDENT = 26
_WIDTH = 120


@dataclass(frozen=True)
class Finding:
    """A check's result. A warning costs speed or memory, and a fault prevents serving."""

    verdict: Literal["ok", "warning", "fault"]
    subject: str
    text: str
    remedy: str | None = None

    def __str__(self) -> str:
        lead = f"{self.verdict:9}{self.subject} ".ljust(_INDENT)
        paragraphs = [(lead, self.text), *([(" " * _INDENT, f"Remedy: {self.remedy}")] if self.remedy else [])]
        return "\n".join(
            textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT, break_on_hyphens=False)
            for first, text in paragraphs
        )


def ok(subject: str, text: str) -> Finding:
    return Finding("ok", subject, text)


def warning(subject: str, text: str, remedy: str) -> Finding:
    return Finding("warning", subject, text, remedy)


def fault(subject: str, text: str, remedy: str) -> Finding:
    return Finding("fault", subject, text, remedy)
