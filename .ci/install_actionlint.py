"""Installs conda-forge's build of actionlint into the folder given as the argument."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(folder: Path) -> None:
    packages = await rattler.solve(
        ["conda-forge"], ["actionlint 1.7.*"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, folder, show_progress=False)


asyncio.run(install(Path(sys.argv[1]).resolve()))
os._exit(0)  # rattler's threads can abort an interpreter that shuts down in the ordinary way
