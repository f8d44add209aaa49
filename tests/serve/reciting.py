"""The real server, in this process, over a model that says what a test tells it to."""

import contextlib
import dataclasses
import queue
import threading

import mlx.core as mx
import numpy as np

from effort.runtime.engine import Engine, Settings
from effort.serve import server
from effort.serve.app import Rules
from effort.serve.service import Service
from tests.serve.servers import Clients


class _Recital:
    """Holds a reply to a script, until the request's own constraint forbids that."""

    def __init__(self, tokens, count, constraint):
        self._tokens, self._count, self._constraint = tokens, count, constraint

    def allowed(self):
        allowed = self._constraint and self._constraint.allowed()
        if self._tokens and (allowed is None or allowed[self._tokens[0]]):
            return np.arange(self._count) == self._tokens[0]
        self._tokens = []
        return allowed

    def advance(self, token):
        self._tokens = self._tokens[1:]
        if self._constraint:
            self._constraint.advance(token)

    def check(self, reply):
        if self._constraint:
            self._constraint.check(reply)


class _Closed(Exception):
    pass


class Reciter(Engine):
    """Says `script`, or with None whatever its weights give. `prompt` is the last that it read."""

    script = prompt = None
    closed = False

    def add(self, prompt, settings, meter=None):
        self.prompt = self.tokenizer.decode(prompt)
        if self.script is not None:
            tokens = self.tokenizer.encode(self.script, add_special_tokens=False)
            tokens.append(self.tokenizer.eos_token_id)
            recital = _Recital(tokens, self.token_count, settings.constraint)
            settings = dataclasses.replace(settings, constraint=recital)
        return super().add(prompt, settings, meter)

    @property
    def busy(self):
        if self.closed:
            raise _Closed
        return super().busy


class Reciting(Clients):
    def __init__(self, url, engine):
        super().__init__(url, "unused")
        self.engine = engine

    def saying(self, script):
        self.engine.script = script
        return self


@contextlib.contextmanager
def reciting(model, tokenizer, max_tokens=None, **options):
    """`options` are the engine's."""
    engine, port, urls = (
        Reciter(model, tokenizer, **options),
        server.Port("127.0.0.1", 0),
        queue.Queue(),
    )
    service = Service("tiny", engine, Settings(1.0, max_tokens), {})

    def run():
        with port.socket, contextlib.suppress(_Closed):
            server.serve(port, service, Rules(None, [], 4_000_000, 32, 60), urls.put)
        mx.clear_streams()  # MLX asks this of a thread that ends

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield Reciting(urls.get(timeout=60), engine)
    finally:
        engine.closed = True
        thread.join()
