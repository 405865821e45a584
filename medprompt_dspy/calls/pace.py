"""The pace that all calls to one model with one key share. It slows when the server pushes back, and then recovers."""

import math
import threading
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from medprompt_dspy.calls.faults import Fault

_REMEMBERED_SECONDS = 200
_IDLE_SECONDS = 3
_SHORTEST_HOLD, _LONGEST_HOLD = 0.05, 4.0
_SPEEDING_UP = 0.004  # The nth call since a push back shortens the gap by n times this share.
_AIM = 0.95  # A gap a little too short costs a free refusal now and then, and one too long costs time.
_CALLS_BEFORE_WIDENING = 50


class Turn(NamedTuple):
    started: float
    alone: bool


class Pace:
    """Calls start `gap` seconds apart, and at most `width` at once. Neither binds until the server asks."""

    def __init__(self) -> None:
        self.gap, self.width = 0.0, math.inf
        self._next_start = self._last_push = self._last_narrowed = -math.inf
        self._refusing_since: float | None = None
        self._hold = 0.0  # A further gap, which grows while calls are pushed back and fades once they aren't.
        self._in_flight = self._since_push = self._since_crowded = self._timeouts_in_a_row = 0
        self._accepted: list[float] = []  # When each call started that hasn't been pushed back.
        self._pushes: deque[float] = deque()
        self._lock = threading.Lock()

    def start(self, now: float) -> Turn | float:
        """A turn, or else the seconds after which to ask again."""
        with self._lock:
            if now < self._next_start or self._in_flight >= self.width:
                return max(self._next_start - now, 0.0) or _SHORTEST_HOLD
            if now > self._next_start + _IDLE_SECONDS:
                # Time in which nobody called says nothing of the server's rate.
                self._pushes.clear()
                self._refusing_since = None
            del self._accepted[: bisect_left(self._accepted, now - _REMEMBERED_SECONDS)]
            self._accepted.append(now)
            self._in_flight += 1
            self._since_push += 1
            self.gap *= max(0.0, 1 - _SPEEDING_UP * self._since_push)
            self._next_start = now + max(self.gap, self._hold * 0.7**self._since_push)
            return Turn(now, alone=self.width == 1)

    def end(self, turn: Turn, now: float, fault: Fault | None, retry_after: float | None = None) -> None:
        with self._lock:
            self._refusing_since = (self._refusing_since or now) if fault is Fault.WAIT else None
            if fault is Fault.CROWDED:
                self._narrow(now)
            elif fault is Fault.WAIT:
                if turn.started in self._accepted:
                    self._accepted.remove(turn.started)
                # Calls that were already out when the server pushed back bring no news.
                if turn.started >= self._last_push:
                    self._slow_down(turn.started, now)
                self._next_start = max(self._next_start, now + (retry_after or 0))
            elif fault is None:
                self._since_crowded, self._timeouts_in_a_row = self._since_crowded + 1, 0
                self.width += self._since_crowded % _CALLS_BEFORE_WIDENING == 0
            self._in_flight -= 1

    def note_timeout(self, turn: Turn, now: float) -> None:
        """One may be chance. More mean that calls spend their time in a slow server's queue, as retries would too."""
        with self._lock:
            if turn.started >= self._last_narrowed:
                self._timeouts_in_a_row += 1
                if self._timeouts_in_a_row > 1:
                    self._narrow(now)

    def refusing_for(self, now: float) -> float:
        """How long every call has been pushed back."""
        return now - (self._refusing_since or now)

    def _narrow(self, now: float) -> None:
        self.width = max(1, min(self.width, self._in_flight // 2))
        self._last_narrowed, self._since_crowded, self._timeouts_in_a_row = now, 0, 0

    def _slow_down(self, refused: float, now: float) -> None:
        """The allowance is used up at every push back, so the calls accepted between two of them give its rate."""
        while self._pushes and self._pushes[0] < now - _REMEMBERED_SECONDS:
            self._pushes.popleft()
        if self._pushes and self._accepted_between(self._pushes[-1], refused):
            self.gap = _AIM * (refused - self._pushes[0]) / self._accepted_between(self._pushes[0], refused)
            self._hold = 0.0
        self._hold = min(max(2 * self._hold, self.gap / 6, _SHORTEST_HOLD), max(_LONGEST_HOLD, self.gap / 2))
        self._pushes.append(refused)
        self._next_start, self._last_push, self._since_push = now + self._hold, now, 0

    def _accepted_between(self, first: float, last: float) -> int:
        return bisect_left(self._accepted, last) - bisect_left(self._accepted, first)
