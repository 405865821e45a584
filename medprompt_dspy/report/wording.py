"""Figures as a page words them. Templates use these as filters."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

SIGNIFICANT_BELOW = 0.05


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def points(share: float) -> str:
    return f"{round(share * 100, 1) + 0:+.1f}".replace("-", "\N{MINUS SIGN}")


def dollars(amount: float | None) -> str:
    """Cents, or as many more places as a small amount needs not to read as free."""
    if amount is None:
        return "unknown"
    if 0 < amount < 0.0001:
        return "under $0.0001"
    return f"${amount:,.{2 if amount >= 0.1 or not amount else 3 if amount >= 0.01 else 4}f}"


def day(date: str | None) -> str:
    if date is None:
        return "Not recorded"
    moment = datetime.fromisoformat(date).astimezone(UTC)
    return f"{moment.day} {moment:%B %Y, %H:%M} UTC"


def p_value(value: float) -> str:
    # Near the line, two digits could round a value across it.
    digits = 4 if abs(value - SIGNIFICANT_BELOW) < 0.001 else 2
    return ("p < 0.001" if value < 0.001 else f"p = {value:.{digits}g}").replace(" ", "\N{NO-BREAK SPACE}")


def significant(p: float) -> bool:
    return p < SIGNIFICANT_BELOW


FILTERS: dict[str, Callable[..., Any]] = {
    "percent": "{:.1%}".format,
    "number": "{:,}".format,
    "counted": counted,
    "points": points,
    "dollars": dollars,
    "price": lambda usage: counted(usage.calls, "call") if usage.dollars is None else dollars(usage.dollars),
    "day": day,
    "p_value": p_value,
    "significant": significant,
}
