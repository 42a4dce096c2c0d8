"""Who may see the pages. Every request passes here first."""

import hmac
from urllib.parse import urlsplit

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from brigand.report.pages import POLICY
from brigand.server.identity import PAGE_KEY, Identity
from brigand.server.web.listener import HttpListener

HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    def __init__(self, listener: HttpListener, url: str, identity: Identity) -> None:
        self._listener, self._identity = listener, identity
        self._hosts = {"localhost", "127.0.0.1", "[::1]", _host_of(listener.address), _host_of(urlsplit(url).netloc)}
        # Browsers share cookies between ports, so two servers on one host need two names.
        self._cookie = f"brigand-{urlsplit(url).port}"

    async def __call__(self, request: Request, answer: RequestResponseEndpoint) -> Response:
        response = self._refusal(request) or await answer(request)
        response.headers.update(HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        # A web site can point its own name at 127.0.0.1, and so read what only this machine should.
        if self._listener.loopback and _host_of(request.headers.get("host", "")) not in self._hosts:
            return PlainTextResponse("Open this page by the address that the server printed.", 403)
        if not self._listener.secured:
            return None
        if self._is_secret(request.query_params.get(PAGE_KEY, "")):
            # The secret moves to a cookie, and so out of the address bar, screenshots and copied links.
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie, self._identity.page_secret, secure=True, httponly=True)
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_secret(bearer) or self._is_secret(request.cookies.get(self._cookie, "")):
            return None
        why = "Open the whole link, which is in the file page.url in the server's data folder."
        return PlainTextResponse(why, 401, {"WWW-Authenticate": "Bearer"})

    def _is_secret(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), self._identity.page_secret.encode())


def _host_of(address: str) -> str:
    """Any port will do, since a tunnel has its own."""
    host, _, port = address.rpartition(":")
    return (host if port.isdecimal() else address).lower()
