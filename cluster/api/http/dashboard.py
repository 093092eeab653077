"""Serves /dashboard, a single page with inline style and script. The script fetches all data from /status."""

import base64
import functools
import hashlib
from importlib import resources

from fastapi.responses import HTMLResponse


def dashboard_page() -> HTMLResponse:
    page, policy = _assemble()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy, "Cache-Control": "no-store"})


@functools.cache
def _assemble() -> tuple[str, str]:
    """Return the page, and a content security policy that allows no other script and no other server."""
    style, script = _read("style.css"), "\n".join(map(_read, ("common.js", "status.js", "models.js", "chat.js")))
    page = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("<script></script>", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    )
    return page, policy


def _read(name: str) -> str:
    return (resources.files("tandem.cluster.api.http") / "page" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
