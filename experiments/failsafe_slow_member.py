from lab.api import Run, experiment, faults


@experiment(settings={"failsafe_mode": True})
def failsafe_slow_member(run: Run) -> None:
    """With etcd down, delays one member's replies: 1 s is borne, 5 s demotes the primary."""
    leader = run.leader
    slow = run.inject(faults.Delay("standby", seconds=1))
    run.inject(faults.QuorumLoss())
    run.sleep(run.settings.ttl + 2)
    run.expect("With replies 1 s late, the primary outlasts ttl", run.takes_writes(leader))

    run.heal(slow)
    run.mark("start")
    run.inject(faults.Delay(slow.target, seconds=5))
    run.wait_for_demotion(leader)
    writers = {p["node"] for p in run.history.of("probe") if p["outcome"] == "acknowledged"}
    run.expect("No replica promotes", writers == {leader})

    figures = run.finish()
    run.expect_between("With replies 5 s late, it demotes", figures.demote, 2, run.settings.ttl)
    run.expect_safe()
