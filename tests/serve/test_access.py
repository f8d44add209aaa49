"""Who may use the server. The app runs in this process, and no socket is opened."""

import argparse

import anthropic
import pytest
from starlette.testclient import TestClient

from effort.cli import serve
from effort.runtime.engine import Engine, Settings
from effort.serve.app import Api
from effort.serve.service import Service

PAGE = "https://other.example"


@pytest.fixture
def client_with(loaded):
    def client(*flags):
        serve.add_arguments(parser := argparse.ArgumentParser())
        rules = serve.rules_of(parser.parse_args(["--model", "m", *flags]))
        service = Service("m", Engine(*loaded), Settings(1, 8), {})
        return TestClient(Api(service, None, rules).app(), base_url="http://127.0.0.1:8080")

    return client


def status(client, **headers):
    """Of a request that a page can send without asking first."""
    body = '{"messages": [{"role": "user", "content": "Hi"}]}'
    headers["Content-Type"] = "text/plain"
    return client.post("/v1/messages/count_tokens", content=body, headers=headers).status_code


def test_only_this_machine_s_names_are_answered(client_with):
    client = client_with()
    for host in ("localhost:8080", "LOCALHOST", "127.0.0.1", "[::1]:8080", "192.0.2.7:80"):
        assert status(client, Host=host) == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:8080", "*"):
        assert status(client, Host=host) == 403
    refused = client.get("/health", headers={"Host": "other.example"})
    assert "--allowed-hosts" in refused.json()["error"]["message"]
    for flags in ("--allowed-hosts", "a,Other.example"), ("--allowed-hosts", "*"):
        assert status(client_with(*flags), Host="other.example:8080") == 200
    assert status(client_with("--host", "other.example"), Host="other.example") == 200


def test_only_allowed_pages_are_answered(client_with):
    for origin in (PAGE, "null", "http://localhost:3000", "*"):
        assert status(client_with(), Origin=origin) == 403
    assert status(client_with("--allowed-origins", "*"), Origin=PAGE) == 200
    client = client_with("--allowed-origins", f"{PAGE}/,http://app.example")
    assert [status(client, Origin=o) for o in (PAGE, f"{PAGE}:1")] == [200, 403]
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    granted = client.options("/v1/completions", headers={"Origin": PAGE} | asking).headers
    assert granted["Access-Control-Allow-Origin"] == PAGE
    assert granted["Access-Control-Allow-Headers"] == "x-api-key"


def test_the_key_comes_from_the_environment_unless_it_is_given(client_with, monkeypatch):
    monkeypatch.setenv("EFFORT_API_KEY", "one")
    for flags, wanted in ((), [401, 200, 401]), (("--api-key", "two"), [401, 401, 200]):
        client = client_with(*flags)
        assert [status(client, **{"x-api-key": key}) for key in ("", "one", "two")] == wanted


def test_a_model_has_what_anthropic_s_client_requires(client_with):
    listed = client_with().get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()
    assert anthropic.types.ModelInfo.model_validate(listed["data"][0]).lifecycle == "active"
