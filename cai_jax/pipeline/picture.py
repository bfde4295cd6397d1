"""A picture of a schedule."""

import itertools
from collections.abc import Sequence

from cai_jax.pipeline.schedule import BACKWARD, EQUAL_COSTS, FORWARD, WEIGHTS, Costs, Schedule

_WIDTH, _MARGIN, _ROW = 900, 56, 22  # pixels
# For even and for odd chunks.
_COLOURS = {
    FORWARD: ("#9ecae1", "#4292c6"),
    BACKWARD: ("#a1d99b", "#41ab5d"),
    WEIGHTS: ("#fdd0a2", "#fd8d3c"),
}


def draw(schedule: Schedule, costs: Costs | Sequence[Costs] = EQUAL_COSTS) -> str:
    """An SVG document: a row for each stage, and a box, as wide as its time, for each operation."""
    starts = [0.0, *itertools.accumulate(schedule.tick_durations(costs))]
    scale, bottom = (_WIDTH - _MARGIN) / starts[-1], _ROW * schedule.stages
    shapes = [f'<rect x="{_MARGIN}" width="{_WIDTH - _MARGIN}" height="{bottom}" fill="#e8e8e8"/>']
    for stage, row in enumerate(schedule.cells):
        top = _ROW * stage
        shapes.append(_text(_MARGIN / 2, top, f"stage {stage}"))
        for start, cell in zip(starts, row, strict=False):
            left = _MARGIN + start * scale
            for operation in cell:
                width = schedule.duration(stage, operation, costs) * scale
                shapes.append(
                    f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{_ROW}" '
                    f'fill="{_COLOURS[operation.kind][operation.chunk % 2]}" stroke="white"/>'
                    + _text(left + width / 2, top, operation.microbatch)
                )
                left += width
    legend = "forward in blue, backward in green" + ", weights in orange" * (
        WEIGHTS in schedule.kinds
    )
    shapes.append(_text(_WIDTH / 2, bottom, f"{schedule.idle_share(costs):.1%} idle; {legend}"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + _ROW}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle" style="background:white">\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _text(centre: float, top: float, text: object) -> str:
    return f'<text x="{centre:.1f}" y="{top + _ROW - 7}">{text}</text>'
