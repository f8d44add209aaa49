import pytest

from effort.convert import convert

TOKENS = 1024


def fit(source, out, **options):
    options = {"calibration_tokens": TOKENS, "quiet": True} | options
    (index,) = convert(source, out, **options)
    return index


@pytest.fixture(scope="session")
def fitted(saved_mistral, tmp_path_factory):
    """The folder of the three-layer model at 4.5 bits. Tests must not change it."""
    return fit(saved_mistral, tmp_path_factory.mktemp("fitted"), bits=4.5).parent
