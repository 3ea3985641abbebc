from lab.api import Run, experiment, faults

NODE_FILE = "/etc/lab/node.yml"
READING = ["list", "why", "doctor", "history", "config show"]
LOCAL = [f"check {NODE_FILE}", f"salvage {NODE_FILE}"]
CHANGING = ["reload", "pause", "resume", "config edit --yes --pg work_mem=5MB"]
LONGEST_S = 900


def time_everything(run: Run) -> None:
    here, other = run.standbys[:2]

    def stopwatch(*arguments: str) -> None:
        program = run.workloads.start(here, "stopwatch", *arguments, user="postgres")
        run.wait(lambda: not program.running, f"{' '.join(arguments)} did not end", LONGEST_S)
        if "pause" not in arguments:
            run.cluster.wait_healthy(LONGEST_S)

    with run.workloads.suspended():  # the lab's clients would take a core from the commands
        stopwatch("endpoints")
        for words in READING + LOCAL:
            stopwatch("command", "5", "ha", *words.split())
        for words in CHANGING:
            stopwatch("command", "1", "ha", *words.split())
        stopwatch("command", "1", "ha", "restart", "--yes", other)
        stopwatch("command", "1", "ha", "reinit", "--yes", other)
        stopwatch("command", "1", "ha", "switchover", "--yes")

    run.wait_for_writes()
    checks = run.workloads.start("client", "stopwatch", "health", "200")
    run.sleep(2)
    old = run.leader
    run.mark("start")
    run.inject(faults.PowerOff(old))
    run.wait_for_new_leader(old)
    run.sleep(2)
    checks.stop()
    run.expect_safe()


@experiment(pgbench=True, stand={"scale": 7})
def timings_small(run: Run) -> None:
    """Times each command and endpoint of ha, then fails over under 200 health checks a second.

    Three nodes and 100 MB.
    """
    time_everything(run)


@experiment(pgbench=True, stand={"nodes": 7, "scale": 135})
def timings_large(run: Run) -> None:
    """The same on seven nodes and 2 GB."""
    time_everything(run)
