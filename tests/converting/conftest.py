from types import SimpleNamespace

import pytest

from tests.converting.fake_hub import FakeHub


@pytest.fixture
def hub(source):
    hub = FakeHub()
    hub.repositories["org/tiny"] = source
    yield hub
    hub.stop()


@pytest.fixture
def waits(hub, tmp_path, monkeypatch):
    """Points this process's client at the fake Hub, and collects the seconds that it sleeps."""
    from huggingface_hub import constants, hf_api
    from huggingface_hub.utils import _http

    slept = []
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=slept.append))
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    _http.close_session()
    yield slept
    _http.close_session()
