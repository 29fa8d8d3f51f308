"""Starting and stopping the subprocess that serves MLflow's UI on the loopback interface."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.errors import DensesweepError
from pipeline.tracking import ui_server
from pipeline.tracking.mlflow_private import build_server_environment
from pipeline.tracking.tracking_target import TrackingTarget

_HOST = "127.0.0.1"


@contextmanager
def serve_ui(tracking_target: TrackingTarget, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Serve the UI within the block. Yield its URL, which includes the access token, and the server process.

    If `port` is in use, any free port is taken. Raises DensesweepError if the server exits before it responds.
    """
    try:
        listener = socket.create_server((_HOST, port))
    except OSError:
        listener = socket.create_server((_HOST, 0))
    port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
    environment = (
        os.environ
        | build_server_environment(tracking_target.uri, tracking_target.artifact_directory)
        | {ui_server.TOKEN_ENVIRONMENT_VARIABLE: token}
    )
    argv = [sys.executable, "-P", "-m", ui_server.__name__, str(os.getpid()), str(listener.fileno())]
    with listener, tempfile.TemporaryFile() as log_file:
        process = subprocess.Popen(
            argv, env=environment, stdout=log_file, stderr=log_file, pass_fds=[listener.fileno()]
        )
        try:
            while not _is_server_responding(port):
                if process.poll() is not None:
                    log_file.seek(0)
                    log_tail = tracking_target.redact_credentials(log_file.read().decode(errors="replace"))[-2000:]
                    raise DensesweepError(f"MLflow's server did not start:\n{log_tail}")
                time.sleep(0.05)
            yield f"http://{_HOST}:{port}/?token={token}", process
        finally:
            process.kill()
            process.wait()


def _is_server_responding(port: int) -> bool:
    """Return whether a request to `port` gets an HTTP response, of any status, within half a second."""
    with suppress(OSError), socket.create_connection((_HOST, port), timeout=0.5) as connection:
        connection.sendall(f"GET / HTTP/1.0\r\nHost: {_HOST}\r\n\r\n".encode())
        return connection.recv(64).startswith(b"HTTP")
    return False
