"""Calls this node's REST port, and prints the status and the body.

Usage: rest METHOD PATH [JSON]
"""

import base64
import http.client
import socket
import ssl
import sys

from lab.inside.common import TLS, settings

_TIMEOUT_S = 90


def main(method: str, path: str, body: str | None = None) -> None:
    lab, host, headers = settings(), socket.gethostname(), {"Content-Type": "application/json"}
    connection = http.client.HTTPConnection("127.0.0.1", 8008, timeout=_TIMEOUT_S)
    if lab["tls"]:
        context = ssl.create_default_context(cafile=TLS / "ca.crt")
        context.load_cert_chain(TLS / "node.crt", TLS / "node.key")
        connection = http.client.HTTPSConnection(host, 8008, timeout=_TIMEOUT_S, context=context)
        login = base64.b64encode(f"lab:{lab['password']}".encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    print(response.status, response.read().decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
