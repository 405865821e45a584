"""Matplotlib figures in our style, made without pyplot and whatever the user's own settings are."""

import io
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from medprompt_dspy.report.palette import INK, LINE, SOFT

if TYPE_CHECKING:
    from medprompt_dspy.report.charts import Panel

_STYLE = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # A name with two dollar signs is not a formula.
    "axes.edgecolor": LINE,
    "axes.labelcolor": SOFT,
    "axes.labelpad": 6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "grid.color": LINE,
    "grid.linewidth": 0.6,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "ytick.major.pad": 5,
    "savefig.dpi": 300,
    "svg.fonttype": "none",  # Text stays text, to be searched and edited.
    "svg.hashsalt": "medprompt",  # The same chart gives the same file.
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
}
_LEFT, _RIGHT, _GAP = 0.74, 0.24, 0.1  # Inches.
_styling = threading.RLock()  # Matplotlib's settings belong to the whole process.


class ChartFigure(Figure):
    """A figure that keeps its style when saved, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with _styled():
            super().savefig(*args, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=200)
        return picture.getvalue(), {"width": round(self.get_figwidth() * 100)}


@contextmanager
def _styled() -> Iterator[None]:
    with _styling, matplotlib.style.context(["default", _STYLE]):
        yield


@contextmanager
def any_script() -> Iterator[None]:
    """For measuring and for SVG, where it does no harm that Matplotlib's font lacks a letter."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def drawn(panels: Sequence["Panel"], width: float) -> ChartFigure:
    """The panels one above another. Each has its final size before it is drawn, so that its labels can be measured."""
    with _styled(), any_script():
        figure = ChartFigure(figsize=(width, 1), dpi=72)
        FigureCanvasAgg(figure)
        places, top = [], _GAP
        for panel in panels:
            left = max(_LEFT, panel.names * width)
            axes = figure.add_axes((left / width, 0, 1 - (left + _RIGHT) / width, panel.height))
            axes.set_title(textwrap.fill(panel.title, int((width - 0.8) * 11)))
            panel.draw(axes)
            whole = axes.get_tightbbox() or axes.bbox
            places.append(top + (whole.y1 - axes.bbox.y0) / figure.dpi)
            top += whole.height / figure.dpi + 3 * _GAP
        height = top - 2 * _GAP
        figure.set_size_inches(width, height)
        for axes, panel, bottom in zip(figure.axes, panels, places, strict=True):
            box = axes.get_position()
            axes.set_position((box.x0, 1 - bottom / height, box.width, panel.height / height))
    return figure
