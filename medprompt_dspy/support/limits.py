"""Sizes past which input is refused at once."""

MAX_OPTIONS = 200
MAX_QUESTION_CHARS = 1_000_000
MAX_FILE_BYTES = 1_000_000_000
MAX_NESTING = 32
MAX_K = 500
MAX_VOTES = 1_000
MAX_THREADS = 1_000


def require_count(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
