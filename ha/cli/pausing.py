"""`ha pause` and `ha resume`."""

from functools import partial

from ha.cli.connection import ETCD_TIMEOUT_S, Connection
from ha.cli.output import Outcome, Refusal, names
from ha.cli.survey import Survey
from ha.config import merge_patch, settings_from


async def set_pause(connection: Connection, paused: bool, wait: bool) -> Outcome:
    patch = {"pause": paused or None}
    written = await connection.store.edit_config(
        lambda config: merge_patch(config, patch), 2 * ETCD_TIMEOUT_S
    )
    if not wait:
        line = f"The members will {'pause' if paused else 'resume'} once they see the change."
        return Outcome({"pause": paused, "seen": False}, [line])
    settings, _ = settings_from(written)
    await connection.settle(partial(_unaware, paused), settings.ttl + 2 * settings.loop_wait)
    line = "Paused: there is no automatic failover." if paused else "Resumed."
    return Outcome({"pause": paused, "seen": True}, [line])


def _unaware(paused: bool, survey: Survey) -> str | None:
    if survey.settings.pause != paused:
        raise Refusal("somebody else has just changed `pause` back")
    present = [node for node in survey.nodes.values() if node.is_present]
    if behind := [n.name for n in present if bool(n.detail(bool, "pause")) != paused]:
        return f"{names(behind)} to see it"
    sync = survey.cluster.sync
    if paused and sync and sync.peer_lease and survey.cluster.leader:
        return f"{survey.cluster.leader} to withdraw its peer lease"
    return None
