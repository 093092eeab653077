"""Keeps a replica's inner port for the router, since other machines may reach it and the API may have no key."""

import hmac
import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.cluster.api.errors import ApiError

TICKET_HEADER = "x-tandem-ticket"


class RequireTicket:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.ticket = secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shown = dict(scope["headers"]).get(TICKET_HEADER.encode(), b"")
        if hmac.compare_digest(shown, self.ticket.encode()):
            return await self._app(scope, receive, send)
        refusal = ApiError(403, "This port is for Tandem's router. Use the server's own address.")
        await refusal.response(scope)(scope, receive, send)
