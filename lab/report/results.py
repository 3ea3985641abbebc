"""The published results: a page per experiment, from its latest runs, and an index."""

import re
from collections import defaultdict
from pathlib import Path

import orjson

from lab.errors import LabError
from lab.history import HISTORY_FILE, HistoryError
from lab.report import blocks
from lab.report.benchmark import BENCHMARK_PAGE
from lab.report.field import FIELD_PAGE
from lab.report.lanes import draw_lanes
from lab.report.markup import folded, paragraphs, save, section, table, text
from lab.report.runs import AGENT_NAMES, Run, load_for_publishing, quantity

_INDEX_PAGE = "README.md"
# Beside each page, so that the index can list it when its runs are gone.
_PAGE_DATA = "runs.json"


def write_results(runs_dir: Path, results_dir: Path) -> list[Path]:
    """Rewrite the pages that `runs_dir` has finished runs for; returns the index, then those."""
    latest: dict[tuple[str, str, str], Run] = {}
    unreadable = []
    for path in sorted(runs_dir.glob(f"*/{HISTORY_FILE}")):
        try:
            run = Run.of(path.parent.name, load_for_publishing(path))
        except HistoryError as error:
            unreadable.append(str(error))
            continue
        key = (_page_name(run), run.field("profile"), run.field("agent"))
        if run.finished:
            latest[key] = max(run, latest.get(key, run), key=lambda r: r.field("started_at"))
    if not latest:
        raise LabError(" ".join([f"There is no finished run in {runs_dir}.", *unreadable[:1]]))

    by_page: dict[str, list[Run]] = defaultdict(list)
    for key in sorted(latest, key=lambda key: (key[:2], key[2] != "patroni", key[2])):
        by_page[key[0]].append(latest[key])
    pages = [_write_page(name, runs, runs_dir, results_dir) for name, runs in by_page.items()]
    return [_write_index(results_dir), *pages]


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:100] or "unnamed"


def _page_name(run: Run) -> str:
    name = _file_name(run.field("experiment"))
    reserved = f"{name}.md".lower() in (_INDEX_PAGE.lower(), BENCHMARK_PAGE, FIELD_PAGE)
    return f"{name}-experiment" if reserved else name


def _write_page(name: str, runs: list[Run], runs_dir: Path, results_dir: Path) -> Path:
    for old_picture in (results_dir / name).glob("*.svg"):
        old_picture.unlink()
    by_profile: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_profile[run.field("profile")].append(run)
    parts = [f"# {text(runs[-1].field('experiment'))}", text(runs[-1].field("description"))]
    for profile, compared in by_profile.items():
        verdicts = table(
            ["Agent", "Verdict", "Experiment"],
            ([text(r.agent_name), f"**{r.verdict.safety}**", r.outcome] for r in compared),
        )
        parts += [f"## Profile {text(profile)}", verdicts, blocks.figures(compared)]
        parts += [_run_section(run, runs_dir, results_dir / name) for run in compared]
    data = orjson.dumps([run.as_json() for run in runs], option=orjson.OPT_INDENT_2)
    save(results_dir / name / _PAGE_DATA, data.decode())
    return save(results_dir / f"{name}.md", paragraphs(*parts))


def _run_section(run: Run, runs_dir: Path, page_dir: Path) -> str:
    history = load_for_publishing(runs_dir / run.name)
    stem = _file_name(f"{run.field('profile')}-{run.field('agent')}")
    picture = save(page_dir / f"{stem}.svg", draw_lanes(run, history))
    return section(
        f"### {text(run.setup)}",
        blocks.verdict(run),
        f"![The run over time]({page_dir.name}/{picture.name})",
        folded(
            "Checkers and expectations", paragraphs(blocks.checkers(run), blocks.expectations(run))
        ),
        folded("Timeline of events", blocks.timeline(run, history)),
        blocks.setup(run),
    )


def _write_index(results_dir: Path) -> Path:
    rows = []
    for path in sorted(results_dir.glob(f"*/{_PAGE_DATA}")):
        if not (results_dir / f"{path.parent.name}.md").exists():
            continue
        for report in orjson.loads(path.read_bytes()):
            header, figures = report["run"], report["figures"]
            agent = header.get("agent") or ""
            rows.append(
                [
                    f"[{text(header['experiment'])}]({path.parent.name}.md)",
                    text(header.get("profile") or ""),
                    text(AGENT_NAMES.get(agent, agent)),
                    report["verdict"]["safety"],
                    quantity(figures["outage"], "s"),
                    quantity(figures["lost"]),
                    quantity(figures["overlap"], "s"),
                    report["outcome"],
                ]
            )
    heads = ["Experiment", "Profile", "Agent", "Verdict", "Outage", "Lost", "Two writers", "Test"]
    has_benchmark = (results_dir / BENCHMARK_PAGE).exists()
    has_field = (results_dir / FIELD_PAGE).exists()
    page = paragraphs(
        "# Results",
        "The latest finished run of each experiment, written by `lab report`. The verdict judges"
        " the cluster; the test passes when the experiment saw what it expected, which may be an"
        " unsafe cluster.",
        f"Medians over many runs are in the [benchmark]({BENCHMARK_PAGE})." * has_benchmark,
        f"The failures from the field have [a table of their own]({FIELD_PAGE})." * has_field,
        table(heads, rows),
    )
    return save(results_dir / _INDEX_PAGE, page)
