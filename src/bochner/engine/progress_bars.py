"""Progress bars on standard error, with the rate and the time left."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TimeRemainingColumn
from rich.text import Text

from bochner.context import AdvanceCallback, use_context

_SUMMARY_MIN_SECONDS = 1.0  # seconds: a shorter stage leaves no trace


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.completed / task.elapsed:,.0f} {task.fields['unit']}/s" if task.elapsed else "")


@contextmanager
def show_progress_bars() -> Iterator[None]:
    console = Console(stderr=True, highlight=False)
    columns = (
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        _RateColumn(),
        TimeRemainingColumn(),
        "{task.fields[status]}",
    )
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)

    @contextmanager
    def show_bar(title: str, total: float | None, unit: str) -> Iterator[AdvanceCallback]:
        number = bars.add_task(title, total=total, unit=unit, status="")
        task = bars.tasks[-1]
        try:
            yield lambda amount, total=None: bars.update(number, advance=amount, total=total)
            if (seconds := task.elapsed or 0) > _SUMMARY_MIN_SECONDS:
                rate = f", {task.completed / seconds:,.0f} {unit}/s" if task.completed else ""
                status = f" ({task.fields['status']})" if task.fields["status"] else ""
                console.print(f"{title}: {seconds:.1f} s{rate}{status}", markup=False)
        finally:
            bars.remove_task(number)

    def show_status(text: str) -> None:
        if bars.tasks:
            bars.update(bars.task_ids[-1], status=text)

    with bars, use_context(listener=show_bar, status_listener=show_status):
        yield
