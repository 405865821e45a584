"""Naming a chart's points so that no label covers another, or a point. Lengths are in typographic points."""

import math
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties

from medprompt_dspy.report.palette import SOFT

Place = tuple[float, float]

_HEIGHT, _DOT, _CLEARANCE = 10.0, 4.0, 1.5
_NAME_REACH = (7, 12, 20, 30, 42, 56, 72)
_NUMBER_REACH = (*_NAME_REACH, 90, 110, 135)
_ANGLES = np.radians(np.arange(0, 360, 22.5))
_DIRECTIONS = np.column_stack((np.cos(_ANGLES), np.sin(_ANGLES)))
_LEADER_FROM = 12


def label(
    axes: Axes, places: Sequence[Place], names: Sequence[str], strokes: Sequence[Sequence[Place]], notes: Sequence[str]
) -> None:
    """Write each name that isn't empty beside its point, clear of the strokes if it can be, and the notes below.

    If the names don't all fit, the points are numbered instead, and a key joins the notes.
    """
    dots = axes.transData.transform(places)
    pairs = [pair for stroke in strokes for pair in pairwise(axes.transData.transform(stroke))]
    ink = np.concatenate([np.empty((0, 2)), *(_along(*pair) for pair in pairs)])
    texts = {at: name for at, name in enumerate(names) if name}
    spots = _arrange(axes, dots, texts, ink, _NAME_REACH, strict=True)
    if len(spots) < len(texts):
        notes = [*(f"{number}: {name}" for number, name in enumerate(texts.values(), 1)), *notes]
        texts = {at: str(number) for number, at in enumerate(texts, 1)}
        spots = _arrange(axes, dots, texts, ink, _NUMBER_REACH, strict=False)
    for at, (direction, reach) in spots.items():
        # Anchored on the side that faces the point, a label stays beside it in a browser's narrower font.
        side = ("left", "center", "right")[1 - int(_sides(direction)[0])]
        offset = direction * reach + (0, _sides(direction)[1] * _HEIGHT / 2)
        axes.annotate(texts[at], places[at], tuple(offset), textcoords="offset points", ha=side, va="center_baseline")
        if reach > _LEADER_FROM:
            ends = axes.transData.inverted().transform(dots[at] + np.outer((_DOT, reach - 1), direction))
            axes.plot(*ends.T, color=SOFT, linewidth=0.5, scalex=False, scaley=False)
    _write_below(axes, notes)


def _write_below(axes: Axes, notes: Sequence[str]) -> None:
    """A long key takes as many columns as fit."""
    room = axes.bbox.width + 40
    lines = [line for note in notes for line in _wrapped(note, room)]
    column = max(map(_width, lines), default=0) + 16
    rows = math.ceil(len(lines) / max(1, room // column))
    for at, line in enumerate(lines):
        offset = (-36 + column * (at // rows), -50 - 12.5 * (at % rows))
        axes.annotate(line, (0, 0), offset, xycoords="axes fraction", textcoords="offset points", color=SOFT)


def _arrange(
    axes: Axes, dots: np.ndarray, texts: dict[int, str], ink: np.ndarray, reaches: Sequence[float], *, strict: bool
) -> dict[int, tuple[np.ndarray, float]]:
    """The direction and distance of each label that finds room. The most crowded points choose first.

    If `strict`, a place where the label could be taken for another point's doesn't count as room.
    """
    directions = np.tile(_DIRECTIONS, (len(reaches), 1))
    distances = np.repeat(reaches, len(_DIRECTIONS))
    taken = np.hstack((dots - _DOT, dots + _DOT))
    crowding = (np.linalg.norm(dots[:, None] - dots, axis=2) < 40).sum(axis=1)
    spots = {}
    for at in sorted(texts, key=lambda each: -crowding[each]):
        half = np.array((_width(texts[at]), _HEIGHT)) / 2
        anchors = dots[at] + directions * distances[:, None]
        centres = anchors + _sides(directions) * half
        boxes = np.hstack((centres - half - _CLEARANCE, centres + half + _CLEARANCE))
        inside = (boxes[:, :2] >= axes.bbox.min).all(axis=1) & (boxes[:, 2:] <= np.add(axes.bbox.max, 8)).all(axis=1)
        gaps = np.linalg.norm(np.clip(dots, boxes[:, None, :2], boxes[:, None, 2:]) - dots, axis=2)
        rivals = gaps[:, [each for each in texts if each != at]].min(axis=1, initial=np.inf)
        led = distances > _LEADER_FROM
        leaders = np.linspace(dots[at], anchors, 12).reshape(-1, 2)
        cuts = _overlaps(np.hstack((leaders, leaders)), taken[len(dots) :]).reshape(12, len(boxes), -1).any(axis=(0, 2))
        # An upright leader would be lost in the point's interval.
        unclear = np.where(led, cuts | (rivals < 8) | (abs(directions[:, 0]) < 0.1), rivals < gaps[:, at] + 8)
        free = inside & ~_overlaps(boxes, taken).any(axis=1) & ~(unclear & strict)
        if not free.any():
            continue
        crossed = _overlaps(boxes, np.hstack((ink, ink))).sum(axis=1)
        awkwardness = distances + 15 * (crossed > 0) + 6 * crossed + 120 * unclear - directions[:, 0]
        best = int(np.where(free, awkwardness, np.inf).argmin())
        spots[at] = directions[best], float(distances[best])
        taken = np.vstack((taken, boxes[best]))
        ink = np.vstack((ink, _along(dots[at], anchors[best])))
    return spots


def _sides(directions: np.ndarray) -> np.ndarray:
    return np.sign(directions.round(3))


def _along(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return np.linspace(start, end, int(np.linalg.norm(end - start) / 3) + 2)


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.asarray(((boxes[:, None, :2] < others[:, 2:]) & (boxes[:, None, 2:] > others[:, :2])).all(axis=2))


def _width(text: str) -> float:
    # The font has no Chinese letters to measure, and each is as wide as a dash.
    stand_in = "".join("—" if unicodedata.east_asian_width(letter) in "WF" else letter for letter in text)
    return 1.04 * RendererAgg(1, 1, 72).get_text_width_height_descent(stand_in, FontProperties(), ismath=False)[0]


def _wrapped(text: str, width: float) -> list[str]:
    for letters in range(len(text), 10, -2):
        lines = textwrap.wrap(text, letters, subsequent_indent="\N{NO-BREAK SPACE}" * 4)
        if max(map(_width, lines)) <= width:
            return lines
    return [text]
