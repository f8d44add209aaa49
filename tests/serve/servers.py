"""`effort serve` as a process."""

import contextlib
import functools
import http.client
import json
import re
import signal
import subprocess
import sys
import time

import anthropic
import openai

# Any name lookup by the server ends it.
_WITHOUT_LOOKUPS = """
import os, sys
def hook(event, arguments):
    if event.startswith(("socket.getaddrinfo", "socket.gethostby", "socket.getnameinfo")):
        print("looked up", arguments, file=sys.stderr, flush=True)
        os._exit(9)
sys.addaudithook(hook)
from effort.cli import start
start("serve")
"""


class Clients:
    """The makers' own, for one server on loopback."""

    def __init__(self, url, key):
        self.port, self.key = int(re.search(r":(\d+)/v1", url)[1]), key

    def _connected(self, library, kind, path):
        return kind(
            base_url=f"http://127.0.0.1:{self.port}{path}",
            api_key=self.key,
            max_retries=0,
            timeout=60,
            http_client=library.DefaultHttpxClient(trust_env=False, verify=False),  # no TLS to load
        )

    @functools.cached_property
    def client(self):
        return self._connected(openai, openai.OpenAI, "/v1")

    @functools.cached_property
    def anthropic(self):
        return self._connected(anthropic, anthropic.Anthropic, "")

    def send(self, method, path, body=None, **headers):
        """The open connection, for what the `openai` client will not do."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"} | headers)
        return connection

    def fetch(self, *request, **headers):
        with contextlib.closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.headers, _strictly(response.read() or "null")


def _strictly(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Served(Clients):
    def __init__(self, process, url, log, key):
        super().__init__(url, key)
        self.process, self.log = process, log

    def megabytes(self):
        """Resident now."""
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])) / 1e3

    def settle(self):
        """Waits until it takes requests again, after many have left."""
        while self.fetch("POST", "/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 503:
            time.sleep(0.02)

    def logged(self, pattern):
        """Waits for it."""
        for _ in range(3000):
            if found := re.search(pattern, self.log.read_text()):
                return found
            time.sleep(0.02)
        raise AssertionError(f"no {pattern} in {self.log.read_text()}")


@contextlib.contextmanager
def serving(folder, log, *flags, key="unused"):
    command = [sys.executable, "-c", _WITHOUT_LOOKUPS, "--model", folder, "--port", 0, *flags]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            url = next((line for line in process.stdout if line.startswith("serving at")), None)
            assert url, log.read_text()
            yield Served(process, url, log, key)
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()
