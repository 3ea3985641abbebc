"""The base of every error that the lab explains in one sentence."""


class LabError(Exception):
    pass
