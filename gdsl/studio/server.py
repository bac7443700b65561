"""Serving the page, on loopback only."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from nicegui import app, ui

import gdsl
from gdsl.studio import page
from gdsl.studio.guard import Guard
from gdsl.studio.workspace import UPLOAD_LIMIT, Workspace

_USUAL_PORT = 8642
_FORM_BYTES = 10_000  # around an uploaded file


def serve(port: int | None, browser: bool) -> None:
    """Runs until it is interrupted. Without a `port`, it takes any if the usual one is in use."""
    if not hasattr(os, "fork"):
        raise gdsl.Error("The studio needs Linux or macOS. On Windows, run it under WSL.")
    # The server ends by raising the signal again, which must not skip the cleaning up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with _listening(port) as listener, tempfile.TemporaryDirectory(prefix="gdsl-studio-") as folder:
        port, token = listener.getsockname()[1], secrets.token_hex(24)
        workspace, link = Workspace(Path(folder)), f"http://127.0.0.1:{port}/?token={token}"

        def started() -> None:
            workspace.load()
            print(f"The studio is at {link}\nPress Ctrl-C to end it.", flush=True)
            if browser:
                threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

        app.on_startup(started)
        app.on_shutdown(workspace.close)
        config = uvicorn.Config(
            Guard(_application(workspace), token, port, UPLOAD_LIMIT + _FORM_BYTES),
            interface="asgi3",
            loop="asyncio",
            ws="wsproto",
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=3,
        )
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listening(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listening(0)
        reason = os.strerror(error.errno or 0)
        raise gdsl.Error(f"Cannot listen on port {port}: {reason}. Try another --port.") from None


def _application(workspace: Workspace) -> FastAPI:
    @ui.page("/")
    def index() -> None:
        page.build(workspace)

    outer = FastAPI(openapi_url=None)
    ui.run_with(
        outer,
        title="gdsl studio",
        favicon=page.ICON,
        language="en-US",
        binding_refresh_interval=None,
        reconnect_timeout=30,
        cache_control_directives="private, max-age=86400",
        gzip_middleware_factory=None,
        tailwind=False,
        show_welcome_message=False,
    )
    return outer
