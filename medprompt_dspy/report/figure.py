"""Matplotlib figures in our style, made without pyplot and whatever the user's own settings are."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.outputs import mark_of, signed

INK, SOFT, LINE, PAPER, ACCENT, FAINT = "#18202c", "#566173", "#e2e6ec", "#ffffff", "#2458c5", "#b4c7ee"
# In a page each gives way to a CSS variable, so that a chart follows the dark theme.
_VARIABLES = {INK: "--ink", SOFT: "--soft", LINE: "--line", PAPER: "--paper", ACCENT: "--accent", FAINT: "--faint"}
_THEMED = re.compile("|".join(_VARIABLES))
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
    "legend.frameon": False,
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
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_styling = threading.RLock()  # Matplotlib's settings belong to the whole process.


class ChartFigure(Figure):
    """A figure that keeps its style when saved, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with _styled():
            super().savefig(*args, **options)

    def saved(self, kind: str, **options: Any) -> bytes:
        """The contents of an svg, png or pdf file that is known as ours."""
        file, metadata = io.BytesIO(), {"Creator": mark_of("chart"), **_UNDATED.get(kind, {})}
        with _styled(any_script=kind == "svg"):
            self.savefig(file, format=kind, metadata=metadata, **options)
        return signed(file.getvalue().decode(), "chart").encode() if kind == "svg" else file.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.saved("png", dpi=200), {"width": round(self.get_figwidth() * 100)}


@contextmanager
def _styled(*, any_script: bool = False) -> Iterator[None]:
    """For measuring and for SVG, it does no harm that Matplotlib's font lacks a letter."""
    with _styling, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        if any_script:
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@contextmanager
def drawing(width: float) -> Iterator[ChartFigure]:
    """A figure to draw on. It is laid out once, at the end, and not again each time that it is saved."""
    with _styled(any_script=True):
        figure = ChartFigure(figsize=(width, 1), dpi=72, layout="constrained")
        FigureCanvasAgg(figure)
        yield figure
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)


def for_page(svg: bytes, description: str, css_class: str) -> str:
    """The drawing as it can sit in a page beside others, with the page's font and colours."""
    root = ElementTree.fromstring(svg)
    # Its style sheet would apply to the whole page.
    for part in [*root.findall("{*}metadata"), *root.findall("{*}defs/{*}style/..")]:
        root.remove(part)
    prefix = "c" + digest(description, css_class)[:6]  # Ids are shared by the whole page.
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {
            name.rpartition("}")[2]: _themed(name, value, prefix)
            for name, value in element.items()
            if (element.tag, name) != ("g", "id")
        }
    root.attrib = {"viewBox": root.attrib["viewBox"], "class": css_class, "role": "img", "aria-label": description}
    return ElementTree.tostring(root, encoding="unicode")


def _themed(name: str, value: str, prefix: str) -> str:
    if name == "style":
        return _THEMED.sub(lambda colour: f"var({_VARIABLES[colour[0]]})", value)
    return prefix + value if name == "id" else value.replace("#", f"#{prefix}")
