"""Error feedback between runs of columns, with both the factor and the errors as bytes."""

import numpy as np

from effort.backends.cpu.fitting import bands, gram
from effort.backends.cpu.workspace import Workspace

_RUN = gram.MOST_TOKENS
_LOUDEST = 16  # times the median cost of its run: a louder column would drown the rest in bytes


class Carrier:
    """As `ldlq.carried`, for one band of outputs and each run of 512 columns in turn.

    What is rounded is a correction of about the size of an error, so little is lost. The errors are
    multiplied by the roots of their costs and the factor is divided by them, which evens out both.
    The few loud columns stay in fp32.
    """

    def __init__(self, work: Workspace, costs: np.ndarray) -> None:
        self._work, self._starts = work, range(len(costs) - _RUN, 0, -_RUN)
        self._is_loud, self._roots = np.zeros(len(costs), bool), np.ones(len(costs))
        for run in (slice(start, start + _RUN) for start in self._starts):
            shares = costs[run] / np.median(costs[run])
            self._is_loud[run], self._roots[run] = shares > _LOUDEST, np.sqrt(shares)
        self._errors: gram.Panels | None = None

    def __call__(self, feedback: np.ndarray, errors: np.ndarray, run: slice) -> np.ndarray:
        work, end, starts = self._work, run.stop, [n for n in self._starts if n >= run.stop]
        loud = end + np.flatnonzero(self._is_loud[end:])
        carried = feedback[run, loud] @ errors[loud]
        if not starts:
            return carried
        assert starts[-1] == end

        def narrowed(values: np.ndarray, start: int, power: int) -> gram.Block:
            its = slice(start, start + _RUN)
            return gram.narrow(work, values[:_RUN], self._roots[its] ** power * ~self._is_loud[its])

        if self._errors is None:
            self._errors = self._panels(errors.shape[1], len(self._starts))
        self._errors.extend([narrowed(errors[end:], end, 1)])
        rows, turned = len(carried), bands.columns(work, feedback[run, end:])
        factor = self._panels(rows, len(starts))
        factor.extend([narrowed(turned[start - end :], start, -1) for start in starts])
        if missing := factor.laid.size - rows:
            carried = np.pad(carried, ((0, missing), (0, 0)))
        factor.add_product(self._errors, carried)
        return carried[:rows]

    def _panels(self, width: int, runs: int) -> gram.Panels:
        return gram.Panels(self._work, np.arange(width), runs, runs * _RUN // 4)
