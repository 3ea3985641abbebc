"""The WAL that earlier primaries left unarchived, and who can still archive it. Pure."""

from ha.cli.output import names
from ha.cli.survey import Survey
from ha.core.archive import LEADER_FIRST
from ha.core.wal_files import WalFiles

SETTLED_S = LEADER_FIRST + 2  # members have said what they hold, and had time to archive it
GAP_MEANS = "a restore from an earlier base backup stops there, and lacks every later commit"
GAP_REMEDY = "start the member that has it, or take a new base backup and then `ha archive forget`"
STUCK_MEANS = (
    "if that lasts, archive_command is failing: the archive is down, or it refuses a file that"
    " it has already and there is no restore_command to confirm that with"
)


def holders(survey: Survey) -> dict[str, WalFiles]:
    cluster = survey.cluster
    held = {
        name: member.unarchived & cluster.unarchived for name, member in cluster.members.items()
    }
    return {name: held[name] for name in sorted(held) if held[name]}


def holder_names(survey: Survey) -> str:
    return names(n if survey.nodes[n].answers else f"{n} (no answer)" for n in holders(survey))


def just_listed(survey: Survey) -> bool:
    """A takeover lists files as a matter of course. Where no member can tell, they count as old."""
    in_touch = [n for n in survey.nodes.values() if n.own(bool, "etcd_reachable") is not False]
    ages = [age for node in in_touch if (age := node.own(float, "unarchived_for")) is not None]
    return bool(ages) and max(ages) < SETTLED_S
