"""How many threads a busy machine can bear.

Decoding is thousands of short phases, and each ends only when every task that was taken is done.
When the system takes a core away in mid-task, all the other threads wait for milliseconds. Fewer
threads are then faster, so their number is halved, and tried again after a while.
"""

_WINDOW = 0.05  # seconds of work that are judged together
_STALLED_SHARE = 0.15
_STRIKES = 3  # bad windows in a row: an idle machine has its hiccups too
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0


class Governor:
    def __init__(self) -> None:
        self._limit = self._strikes = 0
        self._retry = 0.0  # when the limit ends
        self._pause = _FIRST_PAUSE
        self._worked = self._stalled = 0.0

    def threads(self, wanted: int, now: float) -> int:
        return min(wanted, self._limit) if now < self._retry else wanted

    def observe(self, threads: int, stalled: float, start: float, end: float) -> None:
        """A program ran from `start` to `end`, and the mean thread was `stalled` for so long."""
        self._worked += end - start
        self._stalled += stalled
        if self._worked < _WINDOW:
            return
        self._strikes = self._strikes + 1 if self._stalled > _STALLED_SHARE * self._worked else 0
        if self._strikes == _STRIKES:
            self._strikes = 0
            self._limit, self._retry = max(threads // 2, 1), end + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        elif end >= self._retry and not self._strikes:
            self._pause = max(self._pause / 2, _FIRST_PAUSE)
        self._worked = self._stalled = 0.0
