import contextlib

import pytest

from effort.convert import convert
from effort.quantize.fit import Fit

TOKENS = 1024


def fit(source, out, **options):
    options = {"calibration_tokens": TOKENS, "quiet": True} | options
    (index,) = convert(source, out, **options)
    return index


@contextlib.contextmanager
def stopped_at(stage):
    """The fit inside is interrupted as it comes to this stage."""
    whole = Fit.stage

    def stopping(self, number):
        if number == stage:
            raise KeyboardInterrupt
        return whole(self, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Fit, "stage", stopping)
        yield


@pytest.fixture(scope="session")
def fitted(saved_mistral, tmp_path_factory):
    """The folder of the three-layer model at 4.5 bits. Tests must not change it."""
    return fit(saved_mistral, tmp_path_factory.mktemp("fitted"), bits=4.5).parent
