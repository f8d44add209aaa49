"""What a long job says while it runs: lines, and on a terminal a bar under them."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from effort.errors import one_line
from effort.io.files import size_text
from effort.io.terminal import warn


def time_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


class Progress:
    """Lines go to stdout; the bar and warnings to stderr. `quiet` leaves only the warnings."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._bar: Any = None

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.write(one_line(line))
        elif not self.quiet:
            print(one_line(line), flush=True)

    def warn(self, message: str) -> None:
        with self._bar.external_write_mode() if self._bar is not None else contextlib.nullcontext():
            warn(message)

    @contextlib.contextmanager
    def working(self, total: int, unit: str = "B", work: float | None = None) -> Iterator[None]:
        """The bar counts to `total`. So do the steps, unless `work` is the sum of their shares."""
        self._left: float = total if work is None else work
        self._marks = [(time.perf_counter(), self._left)]
        self._warm: tuple[float, float] | None = None if work is None else self._marks[0]
        if total and not self.quiet and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit=unit, unit_scale=unit == "B", leave=False)
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
                self._bar = None

    def advance(self, count: int) -> None:
        self._warm = self._warm or (time.perf_counter(), self._left - count)
        if self._bar is not None:
            self._bar.update(count)

    def step(self, done: float) -> tuple[float, float]:
        """Mark a part as finished: its seconds, and the seconds left.

        The first piece of work pays for loading kernels, and the first part fills the pipeline,
        so the rate leaves each out as soon as it can.
        """
        self._left -= done
        now = time.perf_counter()
        since, left_then = self._marks[1 if len(self._marks) > 1 else 0]
        if len(self._marks) == 1 and self._warm and self._warm[1] > self._left:
            since, left_then = self._warm
        took = now - self._marks[-1][0]
        self._marks.append((now, self._left))
        return took, self._left * (now - since) / max(left_then - self._left, 1e-9)

    def layer(self, label: str, read: int, written: int, stages: Mapping[str, float]) -> None:
        took, left = self.step(read)
        detail = ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in stages.items())
        detail = f" ({detail})" if detail else ""
        self.say(f"{label}: {size_text(written)} in {took:.3f} s{detail}, ETA {time_text(left)}")
