"""Calls this node's REST port, and prints the status and the body.

Usage: rest METHOD PATH [JSON]
"""

import base64
import http.client
import ssl
import sys
from contextlib import closing

from lab.inside.common import TLS, settings

_TIMEOUT_S = 90


def call(
    host: str, method: str, path: str, body: str | None = None, timeout_s: float = _TIMEOUT_S
) -> tuple[int, str]:
    lab, headers = settings(), {"Content-Type": "application/json"}
    connection = http.client.HTTPConnection(host, 8008, timeout=timeout_s)
    if lab["tls"]:
        context = ssl.create_default_context(cafile=TLS / "ca.crt")
        context.load_cert_chain(TLS / "node.crt", TLS / "node.key")
        connection = http.client.HTTPSConnection(host, 8008, timeout=timeout_s, context=context)
        login = base64.b64encode(f"lab:{lab['password']}".encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    with closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def main(method: str, path: str, body: str | None = None) -> None:
    print(*call("127.0.0.1", method, path, body))


if __name__ == "__main__":
    main(*sys.argv[1:])
