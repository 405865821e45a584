"""The charts. Each is drawn by one function, for the page, the notebook and files. Matplotlib loads on first use."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from medprompt_dspy.runs.statistics import Estimate
from medprompt_dspy.support.outputs import write_output
from medprompt_dspy.support.text import plain, shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

    from medprompt_dspy.report.figure import ChartFigure

PAPER_WIDTH, _PHONE_WIDTH = 6.5, 3.5  # Inches.
_LETTERS_AN_INCH = 13
_LOG_SCALE_FROM = 8  # The dearest point's cost over the cheapest's.
# These tell apart on white, on black and with colour blindness. Seven colours and nine markers make 63 pairs.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c")
_MARKERS = "os^DvPX<>"


@dataclass(frozen=True)
class Chart:
    """What to draw, at whatever width it is wanted.

    Attributes:
        description: For those who can't see it.
        file: Its name in a folder, without the suffix.
        small: Whether it is as narrow as a phone on any page.
    """

    description: str
    draw: Callable[[Figure], None]
    caption: str = ""
    file: str = "chart"
    small: bool = False

    def plot(self, path: str | Path | None = None, *, width: float = PAPER_WIDTH) -> "Figure":
        """A figure that shows in a notebook, and is saved if `path` is given."""
        kind = Path(path or "").suffix[1:].lower()
        if path is not None and kind not in ("svg", "png", "pdf"):
            raise ValueError(f"A chart's file must end in .svg, .png or .pdf, and {path} does not.")
        if not 2.5 <= width <= 30:
            raise ValueError(f"width is in inches, from 2.5 to 30, and not {width}.")
        figure = self._drawn(width)
        if path is not None:
            write_output(Path(path), figure.saved(kind), "chart")
        return figure

    def saved(self, kind: str) -> bytes:
        return self._figure.saved(kind)

    @cached_property
    def svg(self) -> bytes:
        return self.saved("svg")

    def inline(self) -> str:
        """SVG for a page. Scaling a wide chart down would make its text too small, so a phone gets its own drawing."""
        from medprompt_dspy.report.figure import for_page

        if self.small:
            return for_page(self.svg, self.description, "small")
        narrow = self._drawn(_PHONE_WIDTH).saved("svg")
        return for_page(self.svg, self.description, "wide") + for_page(narrow, self.description, "narrow")

    @cached_property
    def _figure(self) -> ChartFigure:
        return self._drawn(_PHONE_WIDTH if self.small else PAPER_WIDTH)

    def _drawn(self, width: float) -> ChartFigure:
        from medprompt_dspy.report.figure import drawing

        with drawing(width) as figure:
            self.draw(figure)
        return figure


class Point(NamedTuple):
    """A program on the chart of accuracy against cost. Those of one name look alike, and a minor one is hollow."""

    name: str
    cost: float
    accuracy: float
    interval: tuple[float, float] | None = None
    minor: bool = False


class Panel(NamedTuple):
    """One pair of axes.

    Attributes:
        line: The points to join, in order.
        level: The name and accuracy of a level to compare with. It never stretches the axis.
    """

    points: Sequence[Point]
    title: str = ""
    line: Sequence[Point] = ()
    level: tuple[str, float] | None = None


def accuracy_against_cost(panels: Sequence[Panel], unit: str, cost_text: Callable[[float], str], caption: str) -> Chart:
    """Points that are told apart by colour and marker, with one legend for all the panels."""

    def draw(figure: Figure) -> None:
        from medprompt_dspy.report.figure import SOFT

        width = figure.get_figwidth()
        across = max(1, min(int(width / 2.1), math.ceil(math.sqrt(len(panels)))))
        down = math.ceil(len(panels) / across)
        names = dict.fromkeys(point.name for panel in panels for point in panel.points if not point.minor)
        looks = dict(zip(names, zip(cycle(_COLOURS), cycle(_MARKERS)), strict=False))
        legend: dict[str, Any] = {}
        for place, panel in enumerate(panels):
            axes = figure.add_subplot(down, across, place + 1)
            axes.set_title(_wrapped(panel.title, width / across - 0.8))
            is_logarithmic = _cost_axis(axes, [point.cost for point in panel.points], width / across - 0.8)
            axes.xaxis.set_major_formatter(lambda cost, _: cost_text(cost))
            axes.set_xlabel(_wrapped(f"{unit} (log scale)" if is_logarithmic else unit, width / across - 0.2), c=SOFT)
            _share_axis(axes.yaxis, "" if place % across else "Accuracy")
            legend |= _draw_panel(axes, panel, looks)
        labels = [_wrapped(name, width - 0.6) for name in legend]
        longest = max(len(line) for label in labels for line in label.split("\n"))
        columns = max(1, int(width / (longest / _LETTERS_AN_INCH + 0.6)))
        key = figure.legend(list(legend.values()), labels, loc="outside lower left", ncols=columns)
        height = 3.4 if len(panels) == 1 else 2.3
        figure.set_figheight(down * height + key.get_window_extent().height / figure.dpi)

    return Chart("Accuracy against cost", draw, caption)


def _draw_panel(axes: Axes, panel: Panel, looks: Mapping[str, tuple[str, str]]) -> dict[str, Any]:
    """Returns what the legend needs."""
    from medprompt_dspy.report.figure import FAINT, PAPER, SOFT

    legend = {}
    axes.set_ylim(_padded([end for point in panel.points for end in (point.accuracy, *(point.interval or ()))]))
    axes.plot([point.cost for point in panel.line], [point.accuracy for point in panel.line], color=FAINT)
    for point in panel.points:
        style: dict[str, Any] = {"marker": "o", "ms": 4.5, "mfc": PAPER, "mec": SOFT, "zorder": 2.5}
        if not point.minor:
            colour, marker = looks[point.name]
            style = {"marker": marker, "ms": 7.5, "mfc": colour, "mec": PAPER, "mew": 0.6, "zorder": 3}
            if point.interval:
                axes.plot([point.cost] * 2, point.interval, color=colour, alpha=0.4)
        (legend[point.name],) = axes.plot(point.cost, point.accuracy, linestyle="", clip_on=False, **style)
    if panel.level:
        (name, level), (low, high) = panel.level, axes.get_ylim()
        where = " (below the chart)" if level < low else " (above the chart)" if level > high else ""
        name = f"{name} on {panel.title}" if panel.title else name
        legend[f"{name}: {level:.1%}{where}"] = axes.axhline(level, color=SOFT, linewidth=0.8, linestyle=(0, (4, 3)))
    return legend


def error_against_coverage(coverages: Sequence[float], errors: Sequence[float]) -> Chart:
    if not errors:
        raise ValueError("This run has no votes, so there is no coverage to draw.")

    def draw(figure: Figure) -> None:
        from medprompt_dspy.report.figure import ACCENT

        figure.set_figheight(2.4)
        axes = figure.add_subplot()
        axes.plot(coverages, errors, "o-" if len(errors) <= 15 else "-", ms=5, color=ACCENT, clip_on=False, zorder=3)
        axes.set(xlim=(0, 1.02), ylim=(0, min(1, max(0.05, max(errors) * 1.15))))
        _share_axis(axes.xaxis, "Questions answered, strongest votes first")
        _share_axis(axes.yaxis, "Error among them")

    return Chart("Error against the share of questions answered", draw, file="chart-coverage", small=True)


def accuracies(estimates: Mapping[str, Estimate]) -> Chart:
    """A row for each name, with its accuracy and interval."""

    def draw(figure: Figure) -> None:
        from medprompt_dspy.report.figure import ACCENT, FAINT

        figure.set_figheight(0.34 * len(estimates) + 0.8)
        axes, inches = figure.add_subplot(), figure.get_figwidth() / 3
        names = []
        for row, (name, estimate) in enumerate(estimates.items()):
            axes.plot([estimate.low, estimate.high], [row, row], color=FAINT, linewidth=3)
            axes.plot(estimate.value, row, "o", color=ACCENT, ms=5, clip_on=False)
            two_lines = shorten(name, int(2 * inches * _LETTERS_AN_INCH) - 12)
            names.append(_wrapped(f"{two_lines} ({estimate.questions:,})", inches))
        axes.set_yticks(range(len(names)), names)
        ends = [end for estimate in estimates.values() for end in (estimate.low, estimate.high)]
        axes.set(xlim=_padded(ends), ylim=(len(names) - 0.5, -0.5))
        axes.grid(False, axis="y")
        _share_axis(axes.xaxis, "Accuracy, with 95% interval")

    return Chart("Accuracy with its 95% interval", draw)


def _wrapped(name: str, inches: float) -> str:
    breakable = shorten(plain(name), 160).replace("_", "_ ")
    return textwrap.fill(breakable, int(inches * _LETTERS_AN_INCH)).replace("_ ", "_")


def _padded(shares: Sequence[float]) -> tuple[float, float]:
    room = max(0.01, (max(shares) - min(shares)) * 0.08)
    return max(0, min(shares) - room), min(1.005, max(shares) + room)


def _share_axis(axis: Axis, title: str) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda share, _: f"{round(share * 100, 4):g}%")
    axis.set_label_text(title)


def _cost_axis(axes: Axes, costs: Sequence[float], inches: float) -> bool:
    """Returns whether it is logarithmic."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    low, high = min(costs), max(costs) or 1
    if low == 0 or high / low < _LOG_SCALE_FROM:
        axes.set_xlim(-0.03 * high if low < 0.03 * high else 0, high * 1.15)
        axes.xaxis.set_major_locator(MaxNLocator(max(2, round(inches)), steps=[1, 2, 5, 10]))
        return False
    room = (high / low) ** 0.1
    axes.set(xscale="log", xlim=(low / room, high * room))
    times_an_inch = (high / low) ** (1 / inches)
    steps = (1, 2, 5) if times_an_inch < 3 else (1, 3) if times_an_inch < 8 else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=99 if steps[1:] else max(3, int(inches * 2))))
    axes.minorticks_off()
    return True
