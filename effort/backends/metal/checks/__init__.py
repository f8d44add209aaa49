"""Each kernel on its own: it gets the reference's inputs, and must give its outputs."""

from collections.abc import Callable

import numpy as np

from effort.backends.metal.checks import fitting
from effort.backends.metal.checks.encoding import EncoderChecks
from effort.backends.metal.checks.ordered import OrderedChecks
from effort.backends.metal.checks.planes import PlanesChecks


def kernel_checks(weights: np.ndarray) -> dict[str, Callable[[], None]]:
    """A check for each file in `kernels/`. Only the encoders' take the weights' values."""
    outputs, inputs = weights.shape
    return (
        EncoderChecks(weights).checks()
        | OrderedChecks(outputs, inputs).checks()
        | PlanesChecks(outputs, inputs).checks()
        | fitting.CHECKS
    )
