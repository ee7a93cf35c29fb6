"""The report as one web page, which needs no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memstow._categories import CATEGORIES
from memstow._errors import ArgumentError
from memstow._paths import FilePath, atomic_write
from memstow._sizes import format_size
from memstow._text import printable, quoted
from memstow.planning._graph import Graph
from memstow.planning._plan import Plan, describe_gap, describe_source
from memstow.planning._planner import plan as make_plan
from memstow.planning._trace import Trace
from memstow.report._advice import Advice
from memstow.report._breakdown import by_category, live_at, module_tree, moment_of
from memstow.report._findings import groups_of, savings
from memstow.runtime._history import Run, Sample

_ASSETS = Path(__file__).with_name("page")
_DEFAULT_SECONDS = 3
# The plan matters little for a recorded run, and the user is waiting for the program to end.
_RUN_SECONDS = 0.5


def save_report(
    source: Graph | Trace | Plan, path: FilePath, *, timeout: float | None = _DEFAULT_SECONDS
) -> None:
    """Write a web page on where the memory goes, and what would save it.

    A Graph or Trace is planned first. `timeout` is the seconds for each search.
    """
    if not isinstance(source, Graph | Trace | Plan):
        raise ArgumentError(f"expected a Graph, a Trace or a Plan; got {quoted(source)}")
    if not isinstance(source, Plan):
        source = make_plan(
            source, alignment=64 if isinstance(source, Graph) else 1, timeout=timeout
        )
    _write(source, path, timeout)


def save_run_report(
    run: Run, path: FilePath, advice: Advice | None, budget_lines: Sequence[str]
) -> None:
    plan = make_plan(run.trace, timeout=_RUN_SECONDS)
    _write(plan, path, None, run.samples, advice, budget_lines)


def _write(
    plan: Plan,
    path: FilePath,
    timeout: float | None,
    samples: Sequence[Sample] = (),
    advice: Advice | None = None,
    budget_lines: Sequence[str] = (),
) -> None:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"size": format_size, "printable": printable}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    trace = plan.source if isinstance(plan.source, Trace) else None
    moment = plan._peak[1] if trace is None else moment_of(trace)
    live = plan._live_at_peak() if trace is None else live_at(trace, moment)
    page = environment.get_template("page.html").render(
        title=describe_source(plan.source),
        plan=plan,
        verdict=describe_gap(plan),
        trace=trace,
        live_bytes=sum(plan._lifetimes.buffers[index].size for index in live),
        split=by_category(trace, live) if trace else {},
        tree=module_tree(trace, live) if trace else [],
        categories=CATEGORIES,
        advice=advice,
        budget_lines=budget_lines,
        samples=samples,
        groups=groups_of(plan, live),
        savings=savings(plan, timeout),
        data=_chart_data(plan, samples, moment) | {"curve": advice.curve if advice else []},
        plotly=get_plotlyjs(),
    )
    with atomic_write(path) as file:
        file.write(page)


def _chart_data(plan: Plan, samples: Sequence[Sample], moment: int) -> dict[str, Any]:
    """The data for the page's charts, in columns.

    Times start from 0, since JavaScript's numbers are exact only up to 2**53.
    """
    buffers = plan._lifetimes.buffers
    start = min((buffer.lower for buffer in buffers), default=0)
    labels = [plan._label(index) for index in range(len(buffers))]
    origins = {origin: number for number, origin in enumerate(dict.fromkeys(o for _, o in labels))}
    trace = plan.source if isinstance(plan.source, Trace) else Trace(())
    modules = {module: number for number, module in enumerate(dict.fromkeys(trace.modules))}
    return {
        "sizes": [buffer.size for buffer in buffers],
        "lowers": [buffer.lower - start for buffer in buffers],
        "uppers": [buffer.upper - start for buffer in buffers],
        "offsets": [plan.offsets[name] for name, _ in labels],
        "names": [printable(name) for name, _ in labels],
        "originNumbers": [origins[origin] for _, origin in labels],
        "origins": [printable(origin) for origin in origins],
        "ops": [printable(name) for name in plan.order],
        "arena": plan.arena_bytes,
        "peakTime": moment - start,
        "reserved": [(max(time - start, 0), total) for time, total in trace.reserved],
        "categories": CATEGORIES,
        "categoryNumbers": [*map(CATEGORIES.index, trace.categories)],
        "moduleNumbers": [modules[module] for module in trace.modules],
        "modules": [printable(module) for module in modules],
        "phases": [(max(time - start, 0), phase) for time, phase in trace.phases],
        "samples": samples,
    }
