import pytest

from tests.converting.conftest import hub, waits  # noqa: F401


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Where `effort run` keeps its models."""
    monkeypatch.setenv("EFFORT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
