"""The fence that stops PostgreSQL when its permit ends, whatever has become of the agent."""

from ha.guard.client import Guard, GuardError, GuardState

__all__ = ["Guard", "GuardError", "GuardState"]
