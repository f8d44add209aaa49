"""`effort serve`, through the `openai` client."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import openai
import pytest

import effort
from effort.serve.server import Server


@pytest.fixture(scope="module")
def client(buckets, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    command = [sys.executable, "-m", "effort", "serve", "--model", buckets, "--port", "0"]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as server,
    ):
        try:
            url = next(line for line in server.stdout if line.startswith("serving")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()
    assert "Traceback" not in log.read_text()


def ask(client, content="The quick brown fox jumps", stream=False, **extra):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(
        model="any", messages=messages, max_tokens=8, stream=stream, extra_body=extra
    )


def text(reply):
    return reply.choices[0].message.content


def test_one_requests_effort_never_affects_another(client):
    low = ask(client, effort=0.1)
    full = ask(client, effort=1)
    assert text(low) != text(full)
    assert full.usage.prompt_tokens_details.cached_tokens == 0
    assert text(ask(client)) == text(full)
    efforts = [0.1, None, 0.1, 0.1, 1.0, None, 0.1, 1]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda effort: text(ask(client, effort=effort)), efforts)
    assert list(replies) == [text(low if effort == 0.1 else full) for effort in efforts]


def test_streams_completions_and_the_model_list(client, buckets):
    chunks = ask(client, "dog", stream=True, effort=0.5, seed=1)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == text(ask(client, "dog", effort=0.5, seed=1))
    assert client.completions.create(model="x", prompt="The", max_tokens=4).choices[0].text
    assert [model.id for model in client.models.list()] == [str(buckets)]


@pytest.mark.parametrize(
    "bad",
    [
        *({"effort": value} for value in (0, 1.5, "half", True, [0.5])),
        {"messages": "hello"},
        {"messages": []},
        {"stop": 5},
        {"logit_bias": {"1": None}},
        {"logit_bias": {"99999999": 1}},
        {"top_k": 10**6, "temperature": 1},
        {"seed": -1},
    ],
)
def test_a_bad_request_gets_400_and_the_server_lives(client, bad):
    with pytest.raises(openai.BadRequestError):
        ask(client, **bad)
    assert text(ask(client))


def test_an_empty_prompt(client):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="x", prompt="")
    assert text(ask(client))


def test_the_generation_thread_cleans_up_after_mlx(buckets, monkeypatch):
    """Without this, stopping the server now and then aborts the process."""
    cleaned = []
    monkeypatch.setattr(mx, "clear_streams", lambda: cleaned.append(threading.current_thread()))
    Server("127.0.0.1", 0, *effort.load(buckets), model="tiny").server_close()
    assert len(cleaned) == 1 and cleaned[0] is not threading.current_thread()
