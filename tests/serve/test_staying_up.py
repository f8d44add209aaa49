"""Bad requests, clients that leave, and limits, against a real server."""

import contextlib
import json
import re
import socket

import openai
import pytest

from tests.running import refuses, run
from tests.serve.conftest import BODY_BYTES, CONTEXT, PARALLEL, QUEUE
from tests.serve.test_api import FOX, NO_END, ask, complete, text

CHAT = {"messages": [{"role": "user", "content": FOX}]}
ENDLESS = {"prompt": FOX, "max_tokens": CONTEXT, "logit_bias": NO_END}
SAMPLED = {"temperature": 1, "seed": 3, "xtc_probability": 0.5, "top_p": 0.9}


def refusal(server, body, path="/v1/chat/completions", status=400, **headers):
    found, _, answer = server.fetch("POST", path, body, **headers)
    assert found == status, answer
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    return answer["error"]


@pytest.fixture(scope="module")
def sampled(server):
    return text(ask(server.client, **SAMPLED))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("effort", value) for value in (0, 1.5, "half", True, [0.5], float("nan"))),
        *(("temperature", value) for value in (-1, float("nan"), float("inf"), "1")),
        *(("messages", value) for value in ("hello", [], [5], [{"content": "no role"}])),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}]),
        ("messages", [{"role": "assistant", "tool_calls": [{"function": 1}]}]),
        *(("logit_bias", value) for value in ({"1": None}, {"9999": 1}, {"x": 1}, {"1": "nan"})),
        ("xtc_threshold", 0.6),
        ("top_k", 10**6),
        ("seed", -2),
        ("stop", 5),
        ("stream", 1),
        ("n", 0),
        ("max_tokens", 0),
        ("repetition_penalty", 1e-50),
        ("tool_choice", "required"),
        ("response_format", {"type": "yaml"}),
        ("modalities", ["text", "audio"]),
        ("guided_json", {"type": "object"}),
        ("chat_template", "{{ 1 }}"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("chat_template_kwargs", {"return_tensors": "np"}),
    ],
)
def test_a_bad_field_is_named_and_spoils_nothing(server, sampled, field, value):
    assert refusal(server, CHAT | SAMPLED | {field: value})["param"] == field
    assert text(ask(server.client, **SAMPLED)) == sampled


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300, "min_p": 1e-300, "top_p": 1e-300},
        {"logit_bias": {"5": 1e300, "6": -1e300}, "repetition_penalty": 1e-20},
        {"logit_bias": {"5": -1e300}, "frequency_penalty": -1e300, "repetition_penalty": 1e300},
    ],
)
def test_extreme_values_give_numbers(client, extreme):
    reply = ask(client, logprobs=True, top_logprobs=3, **SAMPLED | extreme)
    assert all(entry.logprob <= 0 for entry in reply.choices[0].logprobs.content)


@pytest.mark.parametrize("prompt", ["", [], [[]], [-1], [10**30], [1.5], ["a"] * 129])
def test_a_bad_prompt(client, prompt):
    with pytest.raises(openai.BadRequestError) as refused:
        complete(client, prompt)
    assert refused.value.param == "prompt"


@pytest.mark.parametrize(
    "body", [b'{"prompt": "caf\xe9"}', b"", b"{", b"[]", b"[" * 10**5],
    ids=range(5),
)  # fmt: skip
def test_a_body_that_is_not_a_json_object(server, body):
    assert "the body" in refusal(server, body, "/v1/completions")["message"]


def test_a_body_with_a_bom(server):
    assert (
        server.fetch("POST", "/v1/completions", json.dumps({"prompt": FOX}).encode("utf-8-sig"))[0]
        == 200
    )


def test_a_body_past_the_limit(server):
    assert str(BODY_BYTES) in refusal(server, b" " * (BODY_BYTES + 1), status=413)["message"]
    refusal(server, iter([b" " * BODY_BYTES, b" "]), status=413)  # in chunks, of no stated length
    refusal(server, None, status=413, **{"Content-Length": str(10**12)})


def test_unknown_routes(server):
    refusal(server, CHAT, "/v1/embeddings", 404)
    refusal(server, CHAT, "/health", 405)


def test_the_key(server, client):
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"))
    assert server.fetch("GET", "/v1/models", Authorization="Bearer é")[0] == 401
    assert server.fetch("GET", "/health", Authorization="")[::2] == (200, {"status": "ok"})


def test_the_prompt_cache_is_bounded(client):
    """1 MB holds more than one of these prompts, and fewer than ten."""

    def cached(token):
        return complete(client, [token] * 500).usage.prompt_tokens_details.cached_tokens

    assert [cached(token) for token in range(10, 20)] == [0] * 10
    assert (cached(19), cached(18), cached(10)) == (499, 499, 0)


@pytest.mark.parametrize("path", ["completions", "chat/completions", "responses", "messages"])
def test_a_prompt_far_past_the_context_is_refused_in_little_memory(server, path):
    """Tokenizing all of it takes 1.5 GB."""
    words = "lorem ipsum " * 333_000
    field = {"completions": "prompt", "responses": "input"}.get(path)
    body = {field: words} if field else {"messages": [{"role": "user", "content": words}]}
    before = server.megabytes()
    status, _, answer = server.fetch("POST", f"/v1/{path}", body)
    counted = re.search(rf"of over (\d+) tokens, and the context holds {CONTEXT}", str(answer))
    assert status == 400 and int(counted[1]) < 2 * CONTEXT
    assert server.megabytes() - before < 200


@pytest.mark.parametrize("quoted", [True, False])
@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_arguments_nested_too_deep(server, path, quoted):
    call = {"id": "a", "call_id": "a", "name": "f", "arguments": "DEEP", "input": "DEEP"}
    reply = {"role": "assistant", "tool_calls": [{"function": call}]}
    if path == "messages":
        reply = {"role": "assistant", "content": [call | {"type": "tool_use"}]}
    body = {"messages": [reply, *CHAT["messages"]], "input": [call | {"type": "function_call"}]}
    deep = "[" * 100_000 + "]" * 100_000
    body = json.dumps(body).replace("DEEP" if quoted else '"DEEP"', deep)
    status, _, answer = server.fetch("POST", f"/v1/{path}", body)
    assert status == 400 and re.search("nested|recursion", answer["error"]["message"])


def test_a_client_that_stops_reading_is_dropped(server):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "effort": 0.64})
    head = f"Host: localhost\r\nx-api-key: {server.key}\r\nContent-Length: {len(body)}"
    with socket.socket() as silent:
        silent.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        silent.connect(("127.0.0.1", server.port))
        silent.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert int(server.logged(r"abandoned at effort 0.64: \d+ \+ (\d+)")[1]) < CONTEXT / 2


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_the_model(server, client, stream):
    level = 0.61 if stream else 0.62  # finds its line in the log
    with contextlib.suppress(openai.APITimeoutError):
        impatient = client.with_options(timeout=30 if stream else 0.3)
        with complete(impatient, stream=stream, effort=level, **ENDLESS) as chunks:
            next(chunks)
    assert int(server.logged(rf"abandoned at effort {level}: \d+ \+ (\d+)")[1]) < CONTEXT / 10
    assert text(ask(client))


def test_while_the_model_is_busy(server, client):
    """Health answers, a long prompt and a full queue are refused, and leavers cost nothing."""
    with contextlib.ExitStack() as stack:
        for _ in range(PARALLEL):
            next(stack.enter_context(complete(client, stream=True, **ENDLESS)))
        assert server.fetch("GET", "/health")[0] == 200
        error = refusal(server, {"prompt": [5] * (CONTEXT + 7)}, "/v1/completions")
        assert error["code"] == "context_length_exceeded"
        assert f"{CONTEXT + 7} tokens and the context holds {CONTEXT}" in error["message"]
        with contextlib.ExitStack() as waiting:
            for _ in range(QUEUE):
                waiting.enter_context(complete(client, stream=True, effort=0.63, **ENDLESS))
            assert refusal(server, CHAT, status=503)["code"] == "queue_full"
        server.logged(rf"(abandoned at effort 0.63: \d+ \+ 0 tokens\n[^\n]*?){{{QUEUE}}}")

        before = server.megabytes()
        large = json.dumps(ENDLESS | {"stream": True, "effort": 0.65, "user": "a" * 2_000_000})
        for count in range(1, 61):
            with contextlib.closing(server.send("POST", "/v1/completions", large)) as waiting:
                assert waiting.getresponse().status == 200
            server.logged(rf"(abandoned at effort 0.65: \d+ \+ 0 tokens\n[^\n]*?){{{count}}}")
        assert server.megabytes() - before < 40  # of the 120 that were sent
    server.settle()
    assert text(ask(client))


def test_a_port_in_use_is_refused_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in refuses(capsys, "serve", "--model", "none", "--port", port)


@pytest.mark.parametrize(
    ("flags", "warned"),
    [(("--host", "0.0.0.0"), True), (("--host", "0.0.0.0", "--api-key", "k"), False), ((), False)],
)
def test_an_open_address_without_a_key_gets_a_warning(capsys, tmp_path, flags, warned):
    """The folder is empty, so nothing ever listens."""
    result = run(capsys, "serve", "--model", tmp_path, "--port", 0, *flags)
    assert result.code == 1 and ("set --api-key" in result.err) == warned


def test_an_empty_key_is_refused(capsys):
    assert "--api-key" in refuses(capsys, "serve", "--model", "none", "--api-key", "")


def test_a_response_with_too_many_scores_to_hold_is_refused(server):
    body = ENDLESS | {"n": 128, "logprobs": 20, "echo": True}
    assert "log probabilities" in refusal(server, body, "/v1/completions")["message"]
