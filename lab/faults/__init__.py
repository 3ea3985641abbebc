"""The faults that the lab can inject. Each is proved to have taken hold, and each heals."""

from lab.faults.base import Fault
from lab.faults.custom import Script, Sql
from lab.faults.etcd import Compact, FullQuota, QuorumLoss, RevokeLease, Wipe
from lab.faults.etcd_snapshot import Restore
from lab.faults.machine import ClockStep, Freeze, Kill, PowerOff
from lab.faults.network import Delay, Disconnect, Loss, Partition
from lab.faults.process import FreezeProcess, KillProcess, StopAgent, Switchover
from lab.faults.resources import Busy, FullDisk

__all__ = [
    "FAULTS",
    "Busy",
    "ClockStep",
    "Compact",
    "Delay",
    "Disconnect",
    "Fault",
    "Freeze",
    "FreezeProcess",
    "FullDisk",
    "FullQuota",
    "Kill",
    "KillProcess",
    "Loss",
    "Partition",
    "PowerOff",
    "QuorumLoss",
    "Restore",
    "RevokeLease",
    "Script",
    "Sql",
    "StopAgent",
    "Switchover",
    "Wipe",
]

_KINDS: list[type[Fault]] = [
    *(Kill, PowerOff, Freeze, KillProcess, FreezeProcess, StopAgent, Switchover),
    *(Disconnect, Partition, Loss, Delay, Busy, FullDisk, ClockStep),
    *(QuorumLoss, RevokeLease, Compact, FullQuota, Wipe),
]
FAULTS = {kind.NAME: kind for kind in _KINDS}
