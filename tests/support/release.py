"""The release whose clusters and histories every later one must open."""

from pathlib import Path

RELEASE = "fdd5c9f"
REPOSITORY = Path(__file__).parents[2]
