"""The report as one web page, which needs no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memstow._errors import ArgumentError
from memstow._paths import FilePath, atomic_write
from memstow._sizes import format_size
from memstow._text import printable, quoted
from memstow.planning._graph import Graph
from memstow.planning._plan import Plan, describe_gap, describe_source
from memstow.planning._planner import plan as make_plan
from memstow.planning._trace import Trace
from memstow.report._findings import groups_at_peak, savings
from memstow.runtime._history import Run, Sample

_ASSETS = Path(__file__).with_name("page")
_DEFAULT_SECONDS = 3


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
    _write(source, (), path, timeout)


def save_run_report(run: Run, path: FilePath) -> None:
    _write(make_plan(run.trace, timeout=_DEFAULT_SECONDS), run.samples, path, None)


def _write(plan: Plan, samples: Sequence[Sample], path: FilePath, timeout: float | None) -> None:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"size": format_size, "printable": printable}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("page.html").render(
        title=describe_source(plan.source),
        plan=plan,
        verdict=describe_gap(plan),
        trace=plan.source if isinstance(plan.source, Trace) else None,
        samples=samples,
        groups=groups_at_peak(plan),
        savings=savings(plan, samples, timeout),
        data=_chart_data(plan, samples),
        plotly=get_plotlyjs(),
    )
    with atomic_write(path) as file:
        file.write(page)


def _chart_data(plan: Plan, samples: Sequence[Sample]) -> dict[str, Any]:
    """The data for the page's charts, in columns.

    Times start from 0, since JavaScript's numbers are exact only up to 2**53.
    """
    buffers = plan._lifetimes.buffers
    start = min((buffer.lower for buffer in buffers), default=0)
    labels = [plan._label(index) for index in range(len(buffers))]
    origins = {origin: number for number, origin in enumerate(dict.fromkeys(o for _, o in labels))}
    reserved = plan.source.reserved if isinstance(plan.source, Trace) else ()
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
        "peakTime": plan._peak[1] - start,
        "reserved": [(max(time - start, 0), total) for time, total in reserved],
        "samples": samples,
    }
