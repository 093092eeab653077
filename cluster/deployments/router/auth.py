"""Restricts a replica's internal port to the router. Other machines may reach it, and the API may have no key."""

import hmac
import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.cluster.api.errors import ApiError

TOKEN_HEADER = "x-tandem-router-token"


class RequireRouterToken:
    """ASGI middleware that requires a random token, which the replica tells only to the router."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.token = secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shown = dict(scope["headers"]).get(TOKEN_HEADER.encode(), b"")
        if hmac.compare_digest(shown, self.token.encode()):
            return await self._app(scope, receive, send)
        refusal = ApiError(403, "This port is for Tandem's router. Use the server's own address.")
        await refusal.response(scope)(scope, receive, send)
