"""Prints whether a stopped node's disk has the WAL page that holds a position.

Usage: walpage DATA_DIR POSITION
"""

import re
import struct
import sys
from pathlib import Path

_PAGE_BYTES = 8192
_PAGE_ADDRESS = struct.Struct("=8xQ")


def holds(data: Path, position: int) -> bool:
    page = position - position % _PAGE_BYTES
    wal = data / "pg_wal"
    for path in wal.iterdir() if wal.is_dir() else ():
        if re.fullmatch(r"[0-9A-F]{24}(\.partial)?", path.name) and (size := path.stat().st_size):
            with path.open("rb") as segment:
                segment.seek(page % size)
                header = segment.read(_PAGE_ADDRESS.size).ljust(_PAGE_ADDRESS.size, b"\0")
            if _PAGE_ADDRESS.unpack(header) == (page,):
                return True
    return False


if __name__ == "__main__":
    print(holds(Path(sys.argv[1]), int(sys.argv[2])))
