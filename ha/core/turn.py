"""One pass of the rules: it collects their actions and the next moment that matters."""

from ha.core.actions import Action, Cancel
from ha.core.state import Blocker, State

IDLE_LOOK = 0.5
EAGER_LOOK = 0.015


class Turn:
    __slots__ = ("actions", "blocker", "look_every", "now", "state", "wake_at", "wall_time")

    def __init__(self, state: State, now: float, wall_time: float) -> None:
        self.state = state
        self.now = now
        self.wall_time = wall_time  # only for operators' schedules and for records
        self.actions: list[Action] = []
        self.wake_at = now + state.settings.loop_wait
        self.look_every = IDLE_LOOK
        self.blocker: Blocker | None = None

    def reached(self, moment: float) -> bool:
        """Whether the moment has come. If not, the rules will run again when it does."""
        if self.now >= moment:
            return True
        if moment < self.wake_at:
            self.wake_at = moment
        return False

    def idle(self, lane: str) -> bool:
        return lane not in self.state.running

    def do(self, action: Action) -> bool:
        """Starts the action, unless its lane is busy or it failed a moment ago."""
        lane = action.lane
        if lane is not None:
            if lane in self.state.running:
                return False
            backoff = self.state.backoff.get((lane, type(action)))
            if backoff is not None and not self.reached(backoff[0]):
                return False
            self.state.running[lane] = action
        self.actions.append(action)
        return True

    def cancel(self, lane: str) -> None:
        if lane in self.state.running and lane not in self.state.cancelled:
            self.state.cancelled.add(lane)
            self.actions.append(Cancel(lane))

    def insist(self, action: Action) -> None:
        """Like `do`, but first cancels whatever else runs in the lane."""
        lane = action.lane
        if lane is not None and self.state.running.get(lane, action) != action:
            self.cancel(lane)
        else:
            self.do(action)

    def look_within(self, seconds: float) -> None:
        self.look_every = min(self.look_every, seconds)

    def look_eagerly(self, since: float) -> None:
        self.look_within(self.pace(since))

    def pace(self, since: float) -> float:
        """How often to check on something: quickly at first, slower the longer it takes."""
        return min(IDLE_LOOK, max(EAGER_LOOK, (self.now - since) / 10))

    def wait(self, reason: str, override: str = "", loses: str = "") -> None:
        self.blocker = self.blocker or Blocker(reason, override, loses)
