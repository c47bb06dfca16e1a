"""Serves one page to this machine alone."""

from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from rocroller.errors import Error

LOOPBACK = "127.0.0.1"


def server(page: str, port: int) -> ThreadingHTTPServer:
    """Bound and ready for `serve_forever`. Port 0 takes a free one."""
    content = page.encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Another site could give its own name to this address, and then read the page.
            host = self.headers.get("Host", "").partition(":")[0].lower()
            if host not in (LOOPBACK, "localhost"):
                return self.send_error(HTTPStatus.FORBIDDEN)
            if self.path.partition("?")[0] != "/":
                return self.send_error(HTTPStatus.NOT_FOUND)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        return ThreadingHTTPServer((LOOPBACK, port), Handler)
    except OSError as error:
        reason = (error.strerror or "").lower()
        raise Error(f"cannot serve on port {port}: {reason}; give another --port, or -o") from None
