"""The charts. Each is drawn by one function, for the page, the notebook and files. Matplotlib loads on first use."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report.palette import ACCENT, FAINT, PAPER, SOFT
from medprompt_dspy.runs.statistics import Estimate
from medprompt_dspy.studies.summary import CoveragePoint
from medprompt_dspy.support.files import replacing
from medprompt_dspy.support.text import printable, shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

PAPER_WIDTH, _PAGE_WIDTH, _PHONE_WIDTH = 6.5, 7.5, 3.5  # Inches.
FORMATS = (".svg", ".png", ".pdf")
DOLLARS, TOKENS = "Dollars for 1,000 questions", "Tokens a question"
_LOG_SCALE_FROM = 8  # The dearest point's cost over the cheapest's.


class Point(NamedTuple):
    """A program on the chart of accuracy against cost. A minor one is hollow and has no label."""

    name: str
    cost: float
    accuracy: float
    interval: tuple[float, float] | None = None
    minor: bool = False


@dataclass(frozen=True)
class Panel:
    """One pair of axes, `height` inches tall. `names` is the share of the width kept for names on its left."""

    draw: Callable[["Axes"], None]
    height: float
    names: float = 0.0
    title: str = ""


@dataclass(frozen=True)
class Chart:
    """What to draw, at whatever width it is wanted. The description is for those who can't see it."""

    description: str
    panels: tuple[Panel, ...]

    def plot(self, path: str | Path | None = None, *, width: float = PAPER_WIDTH) -> "Figure":
        """A figure that shows in a notebook, and is saved if `path` is given."""
        if path is not None and Path(path).suffix.lower() not in FORMATS:
            raise ValueError(f"A chart's file must end in .svg, .png or .pdf, and {path} does not.")
        if not 2.5 <= width <= 30:
            raise ValueError(f"width is in inches, from 2.5 to 30, and not {width}.")
        from medprompt_dspy.report.figure import drawn

        figure = drawn(self.panels, width)
        if path is not None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(path)) as draft:
                figure.savefig(draft)
        return figure

    def html(self, *, small: bool = False) -> Markup:
        """Inline SVG. Scaling a wide chart down would make its text too small, so a phone gets a drawing of its own."""
        from medprompt_dspy.report.figure import drawn
        from medprompt_dspy.report.svg import inline_svg

        widths = {"small": _PHONE_WIDTH} if small else {"wide": _PAGE_WIDTH, "narrow": _PHONE_WIDTH}
        drawings = (inline_svg(drawn(self.panels, width), self.description, name) for name, width in widths.items())
        return Markup("".join(drawings))


def stacked(charts: Mapping[str, Chart]) -> Chart:
    """Several charts as one, each under its title."""
    panels = [replace(panel, title=_plain(title)) for title, chart in charts.items() for panel in chart.panels]
    return Chart(next(iter(charts.values())).description, tuple(panels))


def costs_of(runs: Sequence[tuple[Usage, int]]) -> tuple[list[float], str]:
    """Each usage over its number of answers, and the unit: dollars, unless a price is unknown or all are free."""
    dollars = [usage.dollars for usage, _ in runs]
    if None not in dollars and any(dollars):
        return [1000 * (usage.dollars or 0) / count for usage, count in runs], DOLLARS
    return [(usage.fresh_tokens + usage.cached_tokens + usage.output_tokens) / count for usage, count in runs], TOKENS


def accuracy_against_cost(
    points: Sequence[Point],
    *,
    unit: str = DOLLARS,
    line: Sequence[str] = (),
    reference: tuple[str, float] | None = None,
) -> Chart:
    """Named points, with labels that never overprint.

    Args:
        points: What to show.
        unit: What their costs are in.
        line: The names of the points to join, in order.
        reference: The name and accuracy of a level to compare with. It never stretches the axis: if it lies
            outside, a note gives it.
    """
    if not points:
        raise ValueError("There are no points to draw.")
    named = {point.name: point for point in points}
    joined = [(named[name].cost, named[name].accuracy) for name in line]

    def draw(axes: "Axes") -> None:
        from medprompt_dspy.report.labels import label

        _cost_axis(axes, [point.cost for point in points], unit)
        _share_axis(axes.yaxis, "Accuracy")
        axes.set_ylim(_padded([each for point in points for each in (point.accuracy, *(point.interval or ()))]))
        strokes = [joined] if joined else []
        if joined:
            axes.plot(*zip(*joined, strict=True), color=ACCENT, linewidth=1.3)
        for point in sorted(points, key=lambda each: not each.minor):
            if point.interval:
                axes.plot([point.cost] * 2, point.interval, color=FAINT, linewidth=1.6, zorder=1.8)
                strokes.append([(point.cost, end) for end in point.interval])
            face, edge, size = (PAPER, SOFT, 4.5) if point.minor else (ACCENT, PAPER, 7.5)
            (dot,) = axes.plot(point.cost, point.accuracy, "o", ms=size, mfc=face, mec=edge, zorder=3, clip_on=False)
            dot.set_label(f"{_plain(point.name)}: {point.accuracy:.1%} at {_cost_text(point.cost, unit)}")
        notes = []
        if reference:
            name, level = _plain(reference[0]), reference[1]
            low, high = axes.get_ylim()
            where = "below this chart" if level < low else "above this chart" if level > high else "the dashed line"
            notes.append(f"{name}: {level:.1%} ({where})")
            if low <= level <= high:
                axes.axhline(level, color=SOFT, linewidth=0.8, linestyle=(0, (4, 3)))
                strokes.append([(end, level) for end in axes.get_xlim()])
        names = ["" if point.minor else _plain(point.name) for point in points]
        label(axes, [(point.cost, point.accuracy) for point in points], names, strokes, notes)

    return Chart("Accuracy against cost", (Panel(draw, height=3.0),))


def error_against_coverage(points: Sequence[CoveragePoint]) -> Chart:
    if not points:
        raise ValueError("This run has no votes, so there is no coverage to draw.")

    def draw(axes: "Axes") -> None:
        errors = [point.error for point in points]
        shape = "o-" if len(points) <= 15 else "-"
        axes.plot([point.coverage for point in points], errors, shape, ms=5, color=ACCENT, clip_on=False, zorder=3)
        axes.set(xlim=(0, 1.02), ylim=(0, min(1, max(0.05, max(errors) * 1.15))))
        _share_axis(axes.xaxis, "Questions answered, strongest votes first")
        _share_axis(axes.yaxis, "Error among them")

    return Chart("Error against the share of questions answered", (Panel(draw, height=1.8),))


def accuracies(estimates: Mapping[str, Estimate]) -> Chart:
    """A row for each name, with its accuracy and interval."""

    def draw(axes: "Axes") -> None:
        letters = int(axes.figure.bbox.width / axes.figure.dpi * 4.2)
        names = []
        for row, (name, each) in enumerate(estimates.items()):
            axes.plot([each.low, each.high], [row, row], color=FAINT, linewidth=3)
            axes.plot(each.value, row, "o", color=ACCENT, ms=5, clip_on=False)
            lines = textwrap.wrap(f"{shorten(_plain(name), 2 * letters - 12)} ({each.questions:,})", letters)
            names.append("\n".join(lines))
        axes.set_yticks(range(len(names)), names)
        ends = [end for each in estimates.values() for end in (each.low, each.high)]
        axes.set(xlim=_padded(ends), ylim=(len(names) - 0.5, -0.5))
        axes.grid(False, axis="y")
        _share_axis(axes.xaxis, "Accuracy, with 95% interval")

    return Chart("Accuracy with its 95% interval", (Panel(draw, height=0.34 * len(estimates) + 0.2, names=0.34),))


def _plain(name: str) -> str:
    return shorten(printable(name), 120)


def _padded(shares: Sequence[float]) -> tuple[float, float]:
    room = max(0.01, (max(shares) - min(shares)) * 0.08)
    return max(0, min(shares) - room), min(1.005, max(shares) + room)


def _share_axis(axis: "Axis", title: str) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda share, _: f"{round(share * 100, 4):g}%")
    axis.set_label_text(title)


def _cost_axis(axes: "Axes", costs: Sequence[float], unit: str) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator

    low, high, inches = min(costs), max(costs), axes.bbox.width / axes.figure.dpi
    logarithmic = low > 0 and high / low >= _LOG_SCALE_FROM
    if logarithmic:
        room = (high / low) ** 0.1
        axes.set(xscale="log", xlim=(low / room, high * room))
        times_an_inch = (high / low) ** (1 / inches)
        steps = (1, 2, 5) if times_an_inch < 3 else (1, 3) if times_an_inch < 8 else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=99 if steps[1:] else int(inches * 2)))
        axes.minorticks_off()
    else:
        axes.set_xlim(-0.03 * (high or 1) * (low < 0.03 * high or not high), (high or 1) * 1.15)
        axes.xaxis.set_major_locator(MaxNLocator(max(3, int(inches)), steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda cost, _: _cost_text(cost, unit))
    axes.set_xlabel(unit + " (log scale)" * logarithmic)


def _cost_text(cost: float, unit: str) -> str:
    digits = f"{cost:,.0f}" if cost >= 100 else f"{float(f'{cost:.3g}'):.8f}".rstrip("0").rstrip(".")
    if unit != DOLLARS:
        return digits
    return f"${digits}0" if digits[-2:-1] == "." else f"${digits}"
