"""`effort serve` as a process."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
import time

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


class Served:
    def __init__(self, process, url, log, key):
        self.process, self.log, self.key = process, log, key
        self.port = int(re.search(r":(\d+)/v1", url)[1])
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key,
            max_retries=0,
            timeout=60,
            http_client=direct,
        )

    def send(self, method, path, body=None, **headers):
        """The open connection, for what the `openai` client will not do."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"} | headers)
        return connection

    def fetch(self, *request, **headers):
        with contextlib.closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.headers, json.loads(response.read() or "null")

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
