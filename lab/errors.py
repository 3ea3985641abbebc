"""The base of every error that the lab explains in one sentence."""

from ha.errors import HaError


class LabError(HaError):
    pass
