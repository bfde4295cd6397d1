"""Showing a run's progress: a bar on a terminal, and plain lines elsewhere."""

import collections
import datetime
import importlib.util
import math
import statistics
import sys
import time

from cai_jax.training.evaluation import EVALUATION_PREFIX
from cai_jax.training.hooks import Hook, Metrics, Run

_RATE_WINDOW = 20  # steps; their median leaves out pauses for evaluation and checkpoints
_SECONDS_BETWEEN_LINES = 10
_STEPS_ALWAYS_SHOWN = 10


def progress_hook() -> Hook:
    has_bar = sys.stdout.isatty() and importlib.util.find_spec("rich")
    return ProgressBar() if has_bar else ProgressLines()


class ProgressLines(Hook):
    """A line for the first steps and the last, one every few seconds, and one an evaluation."""

    def __init__(self) -> None:
        self._recent: collections.deque[Metrics] = collections.deque(maxlen=_RATE_WINDOW)
        self._unshown_step: int | None = None
        self._shown_at = -math.inf

    def log(self, run: Run, step: int, metrics: Metrics) -> None:
        if "loss" in metrics:
            self._recent.append(metrics)
            self._show_step(run, step)
        else:
            figures = (
                f"{name.replace(EVALUATION_PREFIX, 'eval ')} {value:.4f}"
                for name, value in metrics.items()
                if name != f"{EVALUATION_PREFIX}weight"
            )
            self._catch_up(run)
            self._print("  ".join([_count(run, step), *figures]))

    def finish(self, run: Run) -> None:
        self._catch_up(run)

    def _show_step(self, run: Run, step: int) -> None:
        self._unshown_step = step
        is_overdue = time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES
        if is_overdue or len(self._recent) <= _STEPS_ALWAYS_SHOWN:
            self._catch_up(run)

    def _catch_up(self, run: Run) -> None:
        if (step := self._unshown_step) is not None:
            self._print(f"{_count(run, step)}  {self._figures(run, step)}")
            self._unshown_step, self._shown_at = None, time.monotonic()

    def _print(self, line: str) -> None:
        print(line, flush=True)

    def _figures(self, run: Run, step: int) -> str:
        figures = [f"loss {self._recent[-1]['loss']:.4f}"]
        if load := self._recent[-1].get("expert_load_max"):
            figures.append(f"busiest expert {load:.1f}x")
        if tokens := self._typical("tokens_per_second"):
            figures.append(f"{tokens:,.0f} tokens/s")
        elif rows := self._typical("rows_per_second"):
            figures.append(f"{rows:,.1f} rows/s")
        if mfu := self._typical("mfu"):
            figures.append(f"MFU {mfu:.1%}")
        if run.steps and (seconds := self._typical("step_seconds")):
            left = datetime.timedelta(seconds=round(seconds * (run.steps - step)))
            figures.append(f"{left} left")
        if run.position.skipped:
            figures.append(f"{run.position.skipped} skipped")
        return "  ".join(figures)

    def _typical(self, name: str) -> float | None:
        values = [metrics[name] for metrics in self._recent if name in metrics]
        return statistics.median(values) if values else None


class ProgressBar(ProgressLines):
    def start(self, run: Run) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}", markup=False),
        )
        self._task = self._bar.add_task(
            _count(run, run.step), total=run.steps, completed=run.step, figures="compiling"
        )
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def _show_step(self, run: Run, step: int) -> None:
        figures = self._figures(run, step)
        self._bar.update(self._task, description=_count(run, step), completed=step, figures=figures)

    def _print(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False)


def _count(run: Run, step: int) -> str:
    return f"step {step}/{run.steps}" if run.steps else f"step {step}"
