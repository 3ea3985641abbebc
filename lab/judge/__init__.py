"""Figures and verdicts: pure functions of a history, defined in docs/measuring.md."""

from lab.judge.checkers import Finding, Verdict, judge
from lab.judge.figures import Figures, measure
from lab.judge.result import Safety
from lab.judge.writes import IdSet

__all__ = ["Figures", "Finding", "IdSet", "Safety", "Verdict", "judge", "measure"]
