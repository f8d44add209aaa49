import pytest

from effort.convert import convert
from tests import models


@pytest.fixture(scope="session")
def buckets(tmp_path_factory):
    """A folder with a tiny Mistral and both its formats. Rows are long enough for vectors."""
    folder = models.save(tmp_path_factory.mktemp("buckets"), hidden_size=128, intermediate_size=192)
    convert(folder, folder, fp16=True, q8=True, quiet=True)
    return folder
