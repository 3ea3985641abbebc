"""The wall clock steps

No effect.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_no_outage


@experiment(stand={"fake_clock": True})
def clock_steps(run: Run) -> None:
    """Steps the leader's clock, then a standby's, five minutes forward and five back."""
    for target in ("leader", "standby"):
        for seconds in (300, -300):
            run.inject(faults.ClockStep(target, seconds))
            run.sleep(run.settings.loop_wait + run.settings.retry_timeout + 1)
            run.heal()
    run.sleep(run.settings.ttl)
    expect_no_outage(run)
