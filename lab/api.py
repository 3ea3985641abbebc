"""Everything that an experiment file or a test needs. See docs/experiments.md."""

from lab import faults
from lab.cluster import Cluster
from lab.errors import LabError
from lab.experiment import Experiment, experiment
from lab.judge import Figures, IdSet
from lab.run import Run
from lab.stand import Stand

__all__ = [
    "Cluster",
    "Experiment",
    "Figures",
    "IdSet",
    "LabError",
    "Run",
    "Stand",
    "experiment",
    "faults",
]
