"""Fixtures for the tests that run real processes."""

from tests.support.postgres import servers

__all__ = ["servers"]
