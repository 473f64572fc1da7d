"""Listens on an address, and runs the application there until a signal stops it."""

import os
import re
import socket
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any

import uvicorn

from cmt_dense.console import StopRequest, say
from cmt_dense.errors import UserError
from cmt_dense.inference.predictor import Predictor
from cmt_dense.options.commands import ServeOptions
from cmt_dense.serving.app import TOKEN_VARIABLE, create_app

_SHORTEST_TOKEN = 16
_MAKE_ONE = f"""{TOKEN_VARIABLE}=$(python -c "import secrets; print(secrets.token_hex())")"""


def serve(model: str, options: ServeOptions, predictor_options: Mapping[str, Any]) -> None:
    # From the environment, since any user of a machine can read a command line.
    token = os.environ.get(TOKEN_VARIABLE) or None
    if token and not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", token):
        raise UserError(
            f"{TOKEN_VARIABLE}: must be {_SHORTEST_TOKEN} or more ASCII characters, without "
            f"spaces. To make one: export {_MAKE_ONE}"
        )
    with _bound(options.host, options.port, has_token=bool(token)) as listener:
        app = create_app(Predictor(model, **predictor_options), options, token)
        settings = uvicorn.Config(app, log_level="warning", server_header=False, ws="none")
        server = uvicorn.Server(settings)
        listener.listen(settings.backlog)
        host, port = listener.getsockname()[:2]
        # uvicorn finishes the requests under way, and then sends itself the signal again.
        request = StopRequest()
        with request.listening(), request.at_once(lambda: setattr(server, "should_exit", True)):
            say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl-C ends it")
            server.run([listener])


def _bound(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        if port > 2**16 - 1:
            raise OverflowError("a port is at most 65535")
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        if not (has_token or ip_address(address[0]).is_loopback):
            raise UserError(
                f"--host {host}: other machines could reach it, so it needs a token. To make one: "
                f"export {_MAKE_ONE}"
            )
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # so that it can start again at once
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"--host {host} --port {port}: cannot listen there ({reason})") from None
    return listener
