"""The base of every error whose message is written for an operator."""


class HaError(Exception):
    """The message names the cause and never holds a password."""
