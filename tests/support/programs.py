"""Finds the real programs that tests run, and loopback ports for them."""

import os
import socket
from pathlib import Path


def postgres_bin_dir():
    """`PG_BIN_DIR`, or else the newest PostgreSQL that Debian's packages installed."""
    if chosen := os.environ.get("PG_BIN_DIR"):
        return Path(chosen)
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        raise RuntimeError("no PostgreSQL server found: set PG_BIN_DIR")
    return found[-1].parent


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
