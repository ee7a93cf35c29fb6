"""The lines with which `memstow run` ends."""

from collections.abc import Sequence

from memstow import _core
from memstow._sizes import format_size
from memstow.runtime._stats import Stats
from memstow.torch._explain import explain
from memstow.torch._explanation import JobReport

NOTHING_FITTED = "the budget found nothing to act on: no torch.nn.Module with parameters was called"


def describe_run(own: Stats | None, children: Sequence[Stats]) -> list[str]:
    lines = []
    if own is not None:
        lines.append(_describe(own))
    if len(children) == 1:
        lines.append(f"1 child process: {_describe(children[0])}")
    elif children:
        largest = max(children, key=lambda child: child.peak_reserved_bytes)
        lines.append(f"largest of {len(children)} child processes: {_describe(largest)}")
    if not lines:
        lines.append("no tensors to report: the program did not import torch or NumPy")
    return lines


def describe_budget() -> list[str]:
    return _describe_jobs(explain().jobs) + _describe_paging()


def _describe_jobs(jobs: Sequence[JobReport]) -> list[str]:
    """What a budget did and what that cost, in a few lines for each device."""
    lines = []
    for job in {job.device: job for job in jobs if job.peak_bytes or job.was_refused}.values():
        steps = f"{job.steps:,} step{'s' * (job.steps != 1)}"
        lines.append(
            f"budget of {format_size(job.budget)} on {job.device}: "
            f"peak {format_size(job.peak_bytes)} of tensors over {steps}"
        )
        actions = "; ".join(f"{label}: {text}" for label, text in job.actions().items())
        if job.was_refused:
            lines.append("  last step: refused, since it does not fit")
        else:
            lines.append(f"  last step: {actions or 'nothing was recomputed or moved'}")
        if job.peak_bytes > job.budget and not job.was_refused:
            lines.append(
                f"  the peak passed the budget by {format_size(job.peak_bytes - job.budget)}"
            )
        if job.total_extra_seconds:
            lines.append(
                f"  cost: {job.extra_seconds:,.2f} s in that step, and "
                f"{job.total_extra_seconds:,.1f} s in all"
            )
    return lines


def _describe_paging() -> list[str]:
    """All that this process has offloaded from main memory, with or without a model."""
    figures = _core.paging_figures()
    if not figures.peak_offloaded_bytes:
        return []
    return [
        f"offloaded up to {format_size(figures.peak_offloaded_bytes)} at once; in all "
        f"{format_size(figures.bytes_read)} read, {format_size(figures.bytes_written)} written"
    ]


def _describe(stats: Stats) -> str:
    return (
        f"peak {format_size(stats.peak_live_bytes)} live, "
        f"{format_size(stats.peak_reserved_bytes)} reserved, "
        f"{format_size(stats.peak_rss_bytes)} process RSS; {stats.allocations:,} allocations"
    )
