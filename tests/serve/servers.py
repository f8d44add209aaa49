"""`effort serve` as a process, and a model that says what a test needs it to."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
import time

import openai

from effort.convert import convert
from tests import mistral_tokenizers, models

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


def _spell(text, pieces, used):
    """Tokens for the text, the longest first, and none of them twice."""
    tokens = []
    while text:
        fitting = ((size, t) for size in range(16, 0, -1) for t in pieces.get(text[:size], ()))
        size, token = next(pair for pair in fitting if pair[1] not in (*used, *tokens))
        tokens, text = [*tokens, token], text[size:]
    return tokens


def scripted(folder, scripts):
    """A bucket folder with Mistral's v3 tokenizer, which says `scripts[piece]` after each piece.

    Its layer adds nothing, and its head maps each token of a script to the next.
    """
    vocabulary = mistral_tokenizers.reference("v3").instruct_tokenizer.tokenizer.vocab()
    pieces = {}
    for token, piece in enumerate(vocabulary):
        text = chr(int(piece[3:5], 16)) if re.fullmatch("<0x[0-7].>", piece) else piece
        pieces.setdefault(text.replace("▁", " "), []).append(token)
    following = {pieces[cue][0]: None for cue in scripts}
    for cue, text in scripts.items():
        tokens = _spell(text, pieces, set(following))
        following |= zip([pieces[cue][0], *tokens], [*tokens, 2], strict=True)

    def script(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")) or "layers" not in name:
                tensor.fill_(name == "model.norm.weight")
        for place, (token, then) in enumerate(following.items()):
            tensors["model.embed_tokens.weight"][token, place] = 1
            tensors["lm_head.weight"][then, place] = 4

    mistral_tokenizers.save_model(folder, "v3")
    models.edit_tensors(folder, script)
    convert(folder, folder, q8=True, quiet=True)
    return folder
