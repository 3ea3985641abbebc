"""The error for a configuration that cannot be used."""

from collections.abc import Iterable

from ha.errors import HaError


class ConfigError(HaError):
    """Every problem that was found, each as `where: key: cause`."""

    def __init__(self, problems: Iterable[str], notes: Iterable[str] = ()) -> None:
        self.problems = tuple(problems)
        self.notes = tuple(notes)
        super().__init__("\n".join(self.problems))
