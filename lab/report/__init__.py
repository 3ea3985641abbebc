"""Reports on saved runs: Markdown and pictures for people, JSON and JUnit XML for programs."""

from lab.report.benchmark import Target, write_benchmark
from lab.report.comparison import compare
from lab.report.results import write_results
from lab.report.single import write_run_report

__all__ = ["Target", "compare", "write_benchmark", "write_results", "write_run_report"]
