import pytest

from tests.serve.servers import serving

KEY, ORIGIN = "open sesame", "http://app.example"
CONTEXT, QUEUE, BODY_BYTES, CACHE_BYTES = 50_000, 8, 300_000, 1_000_000


@pytest.fixture(scope="session")
def server(buckets, tmp_path_factory):
    """One process for all the tests. Its context lets a reply last for minutes."""
    flags = (
        *("--api-key", KEY, "--allowed-origins", f"{ORIGIN},http://other.example"),
        *(
            "--max-context",
            CONTEXT,
            "--max-queue",
            QUEUE,
            "--parallel",
            1,
            "--max-body-bytes",
            BODY_BYTES,
        ),
        *("--prompt-cache-bytes", "1MB", "--max-tokens", 8, "--threads", 1, "--host", "localhost"),
    )
    with serving(buckets, tmp_path_factory.mktemp("server") / "log", *flags, key=KEY) as served:
        yield served


@pytest.fixture
def client(server):
    return server.client
