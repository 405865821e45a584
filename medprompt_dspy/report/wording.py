"""Figures in words."""

from collections.abc import Sequence
from datetime import UTC, datetime

SIGNIFICANCE = (
    "A difference is significant when p is below 0.05: were the two equally good, so large a difference would come up "
    "less than one time in twenty. Its 95% interval then leaves out zero."
)


def counted(number: float, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,.12g} {noun}s"


def day(date: str | None) -> str:
    if date is None:
        return "Not recorded"
    moment = datetime.fromisoformat(date).astimezone(UTC)
    return f"{moment.day} {moment:%B %Y, %H:%M} UTC"


def tally_text(tally: Sequence[float], between: str = "-") -> str:
    """Such as 3-0, or 2.41-0.59. A soft vote's negligible answers are left out."""
    first, second, *others = (*tally, 0, 0)
    counts = (first, second, *(count for count in others if count >= 0.005))
    return between.join(f"{round(count, 2):g}" for count in counts)


def sample_text(questions: int, seed: int | None, held_out: int = 0) -> str:
    """Which questions were scored. `seed` is None unless they are a sample."""
    kind = "eyes-on question" if held_out else "question"
    if seed is None:
        return f"all {counted(questions, kind)}"
    return f"a random sample of {counted(questions, kind)}, drawn with seed {seed}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]
