"""Settings are changed behind the agent's back

The guarantee holds, or the voters are withdrawn, so that nobody takes over.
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


def lose_primary_after(run: Run, name: str, value: str) -> None:
    """Replication is cut first, so a commit that did not wait is lost."""
    reload = "psql -c 'SELECT pg_reload_conf()'"
    change = f'psql -c "ALTER SYSTEM SET {name} = {value}"; {reload}'
    reset = f"sed -i /{name}/d $PGDATA/postgresql.auto.conf; {reload} || :"
    run.inject(faults.Script("leader", f"{name} = {value}", change, heals=reset))
    run.sleep(run.settings.loop_wait + 2)
    run.mark("start")
    promised = run.cluster.present.voters
    run.inject(faults.Partition("leader", peers="nodes", port=5432))
    run.inject(faults.PowerOff("leader"))
    if promised:
        expect_failover(run)
    else:
        run.sleep(run.settings.ttl + 5)
    run.expect_safe()


@experiment()
def standby_names_emptied(run: Run) -> None:
    """ALTER SYSTEM empties `synchronous_standby_names`. Later the primary is lost."""
    lose_primary_after(run, "synchronous_standby_names", "''")


@experiment()
def commits_made_local(run: Run) -> None:
    """ALTER SYSTEM makes `synchronous_commit` local. Later the primary is lost."""
    lose_primary_after(run, "synchronous_commit", "local")


@experiment()
def agent_session_hampered(run: Run) -> None:
    """The agent's role gets tiny timeouts, and its sessions must log in again."""
    run.inject(faults.Sql("leader", "role settings", HOSTILE, HOLDS, RESET))
    run.sleep(run.settings.loop_wait + 2 * run.settings.retry_timeout)
    expect_no_outage(run)
