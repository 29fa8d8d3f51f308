"""The entry point of the subprocess that serves MLflow's UI, with token authentication."""

import hashlib
import hmac
import json
import os
import sys
from typing import Any

from pipeline.system.machine import set_parent_death_signal
from pipeline.tracking.mlflow_private import UI_LOCAL_STORAGE, load_server_app

# Every user can read a process's command line, but only its owner can read its environment.
TOKEN_ENVIRONMENT_VARIABLE = "DENSESWEEP_UI_TOKEN"
_LOGIN_PAGE = f"""<script>
Object.assign(localStorage, {json.dumps(UI_LOCAL_STORAGE)}); location.replace("./" + location.hash)
</script>"""


class TokenAuthMiddleware:
    """ASGI middleware that responds with 401 unless a request has `token` in its cookie or as a bearer token.

    A request for `/?token=...` sets the cookie and redirects to the UI. MLflow's clients send the bearer token.
    """

    def __init__(self, app: Any, token: str) -> None:
        self.app, self.token = app, token
        # Browsers share cookies between ports, so each server's cookie has a distinct name.
        self.cookie_name = f"densesweep-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    def _is_valid_token(self, candidate: str) -> bool:
        return hmac.compare_digest(candidate.encode(), self.token.encode())

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.requests import HTTPConnection
        from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse

        handler = self.app
        if scope["type"] != "lifespan":
            request = HTTPConnection(scope)
            cookie_token = request.cookies.get(self.cookie_name, "")
            bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
            if scope["path"] == "/" and self._is_valid_token(request.query_params.get("token", "")):
                handler = RedirectResponse("./", 303)  # a browser keeps the URL's fragment
                if request.headers.get("sec-fetch-mode") == "navigate":
                    handler = HTMLResponse(_LOGIN_PAGE)
                handler.set_cookie(self.cookie_name, self.token, httponly=True, samesite="lax")
            elif not (self._is_valid_token(cookie_token) or self._is_valid_token(bearer_token)):
                handler = PlainTextResponse("Open one of the links that `densesweep ui` printed.", 401)
        await handler(scope, receive, send)


def main(parent_pid: int, socket_descriptor: int) -> None:
    """Serve the UI on the inherited listening socket `socket_descriptor`, until the process `parent_pid` exits."""
    set_parent_death_signal(parent_pid)

    import uvicorn

    app = TokenAuthMiddleware(load_server_app(), os.environ.pop(TOKEN_ENVIRONMENT_VARIABLE))
    uvicorn.run(app, fd=socket_descriptor, access_log=False)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
