import contextlib
import functools

import pytest

import effort
from tests.serve.dialects import tokenizer_of
from tests.serve.reciting import reciting
from tests.serve.servers import serving

KEY = "open sesame"
CONTEXT, PARALLEL, QUEUE, BODY_BYTES, SEND_TIMEOUT = 50_000, 8, 2, 4_200_000, 0.5


@pytest.fixture(scope="package")
def server(buckets, tmp_path_factory):
    """One process for all the tests. Its context lets a reply last for minutes."""
    flags = (
        *("--api-key", KEY),
        *("--max-context", CONTEXT, "--parallel", PARALLEL, "--max-queue", QUEUE),
        *("--max-body-bytes", BODY_BYTES, "--send-timeout", SEND_TIMEOUT),
        *("--prompt-cache-bytes", "1MB", "--max-tokens", 8, "--threads", 1, "--host", "localhost"),
    )
    with serving(buckets, tmp_path_factory.mktemp("server") / "log", *flags, key=KEY) as served:
        yield served


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="package")
def loaded(buckets):
    return effort.load(buckets, threads=1)


@pytest.fixture(scope="package")
def speaking(loaded):
    """Gives the server of a dialect. They share one model, so use one at a time."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def served(name):
            return stack.enter_context(reciting(loaded[0], tokenizer_of(name), context=4000))

        yield served
