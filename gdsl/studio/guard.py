"""Middleware that checks the host, origin, token and size of every request and websocket.

The link has the token in its query. The page is told that it lives under `/TOKEN/`, so all that it
asks for has the token in its path. A cookie would also be sent to every other port of this host.
"""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qs

Application = Callable[[Any, Any, Any], Awaitable[None]]

_NO_TOKEN = "Open the link that `gdsl studio` printed. It ends in ?token=..."


class Guard:
    """An ASGI application around `inner`. No request's body may pass `most_bytes`."""

    def __init__(self, inner: Application, token: str, port: int, most_bytes: int) -> None:
        self._inner, self._token, self._most_bytes = inner, token, most_bytes
        names = ("127.0.0.1", "localhost")
        self._hosts = [f"{name}:{port}" for name in names] + [*names] * (port == 80)
        sockets = " ".join(f"ws://{host}" for host in self._hosts)
        # Vue compiles its templates in the page, which needs inline code and `eval`.
        policy = (
            "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
            f"connect-src 'self' {sockets}; frame-ancestors 'none'; form-action 'none'"
        )
        self._headers = [
            (b"content-security-policy", policy.encode()),
            (b"referrer-policy", b"same-origin"),
            (b"x-content-type-options", b"nosniff"),
        ]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self._inner(scope, receive, send)

        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", []), *self._headers]}
            await send(message)

        in_path = self._is_token(scope["path"][1:].partition("/")[0])
        if refusal := self._refusal(scope, in_path):
            return await _refuse(scope, send_with_headers, *refusal)
        root = f"/{self._token}"
        path = scope["path"] if in_path else root + scope["path"]
        headers = [pair for pair in scope["headers"] if not pair[0].startswith(b"x-forwarded-")]
        scope = {**scope, "root_path": root, "path": path, "headers": headers}
        await self._inner(scope, receive, send_with_headers)

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self._token.encode())

    def _refusal(self, scope: Any, in_path: bool) -> tuple[int, str] | None:
        def header(name: bytes) -> list[str]:
            return [value.decode("latin-1") for key, value in scope["headers"] if key == name]

        if len(host := header(b"host")) != 1 or host[0] not in self._hosts:
            return 403, f"The studio answers only as {self._hosts[0]} or {self._hosts[1]}."
        if header(b"origin") not in ([], [f"http://{host[0]}"]):
            return 403, "The studio answers only its own page."
        query = parse_qs(scope["query_string"].decode("latin-1"))
        if not (in_path or self._is_token(query.get("token", [""])[0])):
            return 403, _NO_TOKEN
        if header(b"transfer-encoding"):
            return 411, "A request must state its length."
        if any(int(length) > self._most_bytes for length in header(b"content-length")):
            return 413, "The upload is too large."
        return None


async def _refuse(scope: Any, send: Any, status: int, text: str) -> None:
    if scope["type"] == "websocket":  # closing before it is accepted answers 403
        return await send({"type": "websocket.close"})
    headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": text.encode() + b"\n"})
