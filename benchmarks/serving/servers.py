"""A server as a process on loopback, with a client for it."""

import contextlib
import socket
import subprocess
import tempfile
import time
from typing import NamedTuple

import openai

from benchmarks.common import EFFORT

MODEL_HELP = "a bucket folder, as `effort convert --planes` writes it"


class Server(NamedTuple):
    client: openai.OpenAI
    url: str  # without the /v1
    pid: int


@contextlib.contextmanager
def started(*command):
    """effort and llama.cpp name their address with the same flags."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, direct = f"http://127.0.0.1:{port}", openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_up(client, url):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Server(client, url, process.pid)
        finally:
            process.terminate()


def _is_up(client, url):
    with contextlib.suppress(openai.APIError):
        return client.get(f"{url}/health", cast_to=object)


def serving(folder, *flags):
    return started(*EFFORT, "serve", "--model", folder, *flags)
