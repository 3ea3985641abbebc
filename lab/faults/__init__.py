"""The faults that the lab can inject. Each is proved to have taken hold, and each heals."""

from lab.faults.archive import Archive
from lab.faults.base import Fault
from lab.faults.custom import Script, Sql
from lab.faults.disk import LostDisk, Reinit, SlowDisk
from lab.faults.etcd import Compact, FullQuota, QuorumLoss, RevokeLease, Wipe
from lab.faults.etcd_snapshot import Restore
from lab.faults.machine import ClockStep, Freeze, Kill, PowerOff
from lab.faults.network import Delay, Disconnect, Latency, Loss, Partition
from lab.faults.process import FreezeProcess, KillProcess, StopAgent, Switchover
from lab.faults.resources import Busy, CpuLimit, FullDisk

__all__ = [
    "FAULTS",
    "Archive",
    "Busy",
    "ClockStep",
    "Compact",
    "CpuLimit",
    "Delay",
    "Disconnect",
    "Fault",
    "Freeze",
    "FreezeProcess",
    "FullDisk",
    "FullQuota",
    "Kill",
    "KillProcess",
    "Latency",
    "Loss",
    "LostDisk",
    "Partition",
    "PowerOff",
    "QuorumLoss",
    "Reinit",
    "Restore",
    "RevokeLease",
    "Script",
    "SlowDisk",
    "Sql",
    "StopAgent",
    "Switchover",
    "Wipe",
]

_KINDS: list[type[Fault]] = [
    *(Kill, PowerOff, Freeze, KillProcess, FreezeProcess, StopAgent, Switchover),
    *(Disconnect, Partition, Loss, Delay, Latency, Busy, CpuLimit, ClockStep),
    *(FullDisk, SlowDisk, LostDisk, Reinit, Archive),
    *(QuorumLoss, RevokeLease, Compact, FullQuota, Wipe),
]
FAULTS = {kind.NAME: kind for kind in _KINDS}
