import shutil

import pytest

from effort.convert import convert
from tests import models


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A tiny Mistral as `source`, `fp16` and `q8`, which no test may change."""
    root = tmp_path_factory.mktemp("exchange")
    models.save(root / "source")
    convert(root / "source", root / "fp16", fp16=True, backend="reference", quiet=True)
    convert(root / "source", root / "q8", q8=True, backend="reference", quiet=True)
    return root


@pytest.fixture
def source(made, tmp_path):
    """A copy of the checkpoint, to change."""
    return shutil.copytree(made / "source", tmp_path / "source")
