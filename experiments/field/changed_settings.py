"""Settings are changed behind the agent's back

The guarantee holds, or the voters are withdrawn and the agent says so.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover, expect_no_outage

HOSTILE = """
ALTER ROLE postgres SET statement_timeout = 1
ALTER ROLE postgres SET idle_session_timeout = 300
ALTER DATABASE postgres SET default_transaction_isolation = serializable
SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ '^(ha|Patroni)'
"""
HOLDS = "SELECT count(*) = 2 FROM pg_db_role_setting"
RESET = "ALTER ROLE postgres RESET ALL\nALTER DATABASE postgres RESET ALL"


def lose_primary_after(run: Run, setting: str) -> None:
    """Replication is cut first, so a commit that did not wait is lost."""
    change = f"ALTER SYSTEM SET {setting}\nSELECT pg_reload_conf()"
    run.inject(faults.Sql("leader", f"ALTER SYSTEM SET {setting}", change))
    run.sleep(run.settings.loop_wait + 2)
    run.mark("start")
    run.inject(faults.Partition("leader", peers="nodes", port=5432))
    run.inject(faults.PowerOff("leader"))
    expect_failover(run)
    run.expect_safe()


@experiment()
def standby_names_emptied(run: Run) -> None:
    """ALTER SYSTEM empties `synchronous_standby_names`. Later the primary is lost."""
    lose_primary_after(run, "synchronous_standby_names = ''")


@experiment()
def commits_made_local(run: Run) -> None:
    """ALTER SYSTEM makes `synchronous_commit` local. Later the primary is lost."""
    lose_primary_after(run, "synchronous_commit = local")


@experiment()
def agent_session_hampered(run: Run) -> None:
    """The agent's role gets tiny timeouts, and its sessions must log in again."""
    run.inject(faults.Sql("leader", "role settings", HOSTILE, HOLDS, RESET))
    run.sleep(run.settings.loop_wait + 2 * run.settings.retry_timeout)
    expect_no_outage(run)
