"""One log line for each decision, and one for each failure. A retry repeats neither."""

import logging

from ha.core.actions import Action, Call, Identify, Poll, Prove
from ha.core.events import Failed

log = logging.getLogger("ha")


def _subject(action: Action) -> str:
    kind = type(action).__name__
    return f"{kind} {action.name}" if isinstance(action, Call) else kind


class Journal:
    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._causes: dict[str, str] = {}

    def decided(self, action: Action) -> None:
        if action.reason and self._reasons.get(_subject(action)) != action.reason:
            self._reasons[_subject(action)] = action.reason
            log.info("%s", action.reason)

    def finished(self, action: Action, result: object) -> None:
        subject = _subject(action)
        if not isinstance(result, Failed) or result.cancelled:
            self._reasons.pop(subject, None)
            if self._causes.pop(subject, None) and isinstance(action, Call):
                log.debug("%s works again", subject)
        elif self._causes.get(subject) != result.cause:
            self._causes[subject] = result.cause
            # The core says what it waits for.
            expected = isinstance(action, Identify | Poll | Prove)
            log.log(logging.DEBUG if expected else logging.WARNING, "%s: %s", subject, result.cause)
