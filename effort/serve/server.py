"""mlx-lm's OpenAI-compatible server, with one bucket model and an `effort` in each request.

The effort travels in the request's adapter field, and becomes the key of mlx-lm's prompt cache.
Requests run one after another, since each vector reads its own rows and a batch would save
nothing. So one request's effort never reaches another.
"""

import argparse
import functools
import json
import socket
from http.server import ThreadingHTTPServer
from typing import Any

import mlx.core as mx
from mlx_lm import server

from effort.errors import EffortError
from effort.formats import selection
from effort.runtime.model import Model

# What mlx-lm's own command line would supply.
_SETTINGS: dict[str, Any] = {
    "adapter_path": None, "draft_model": None, "num_draft_tokens": 0, "pipeline": False,
    "trust_remote_code": False, "chat_template": "", "chat_template_args": {}, "top_k": 0,
    "min_p": 0.0, "prefill_step_size": 512,
    "prompt_cache_size": 10, "prompt_cache_bytes": None, "kv_bits": None, "kv_group_size": 64,
    "quantized_kv_start": 0, "allowed_origins": [],
}  # fmt: skip
_ROUTES = ("/v1/completions", "/v1/chat/completions", "/chat/completions")


class _Provider(server.ModelProvider):
    """Whatever model a request names, it gets the one that is loaded."""

    def __init__(self, settings: argparse.Namespace, model: Model, tokenizer: Any) -> None:
        super().__init__(settings)
        self.model, self.tokenizer = model, tokenizer

    def load_default(self) -> None:
        """It is loaded already."""

    def load(self, name: str, effort: str, draft: str | None = None) -> tuple[Model, Any]:
        self.model.effort = float(effort)
        self.model_key = effort
        return self.model, self.tokenizer


class _Generator(server.ResponseGenerator):
    def _run_generate(self) -> None:
        try:
            super()._run_generate()
        finally:
            # MLX asks this of every thread. Left to the thread's own teardown, which outlasts
            # `join`, its caches can reach for the GIL while Python exits, and abort the process.
            mx.clear_streams()


class _Handler(server.APIHandler):
    def validate_model_parameters(self) -> None:
        """mlx-lm answers a ValueError here with HTTP 400."""
        try:
            super().validate_model_parameters()
        except TypeError as error:
            raise ValueError(str(error)) from None
        self._check_what_would_fail_later()
        effort = self.body.get("effort")
        if effort is None:
            effort = self.response_generator.cli_args.effort
        try:
            self.adapter = repr(selection.check_effort(effort))
        except EffortError as error:
            raise ValueError(str(error)) from None

    def _check_what_would_fail_later(self) -> None:
        """Once generation has begun, the status has been sent."""
        tokens = range(self.response_generator.model_provider.model.args.vocab_size)
        stop = self.body.get("stop") or []
        if not (isinstance(stop, str | list) and all(isinstance(word, str) for word in stop)):
            raise ValueError("stop must be a string or a list of strings")
        if not all(token in tokens for token in (self.top_k, *(self.logit_bias or ()))):
            raise ValueError(f"top_k and the tokens of logit_bias must be below {len(tokens)}")
        if not 0 <= (self.seed or 0) < 2**64:
            raise ValueError("seed must be from 0 to 2**64 - 1")
        field, kind = ("prompt", str) if self.path == _ROUTES[0] else ("messages", list)
        if not (isinstance(self.body.get(field), kind) and self.body[field]):
            raise ValueError(f"{field} must be a {kind.__name__} that is not empty")

    def _set_completion_headers(self, status_code: int = 200) -> None:
        # mlx-lm says 404 for a request that it cannot start, taking it for a missing model.
        bad_request = status_code == 404 and self.command == "POST" and self.path in _ROUTES
        super()._set_completion_headers(400 if bad_request else status_code)

    def handle_models_request(self) -> None:
        model = {"id": self.response_generator.cli_args.model, "object": "model"}
        listing = {
            "object": "list",
            "data": [model | {"created": self.created, "owned_by": "effort"}],
        }
        self._set_completion_headers(200)
        self.end_headers()
        self.wfile.write(json.dumps(listing).encode())


class Server(ThreadingHTTPServer):
    """`defaults` holds `model` (the name to list), `effort`, `temp`, `top_p` and `max_tokens`."""

    def __init__(
        self, host: str, port: int, model: Model, tokenizer: Any, /, **defaults: Any
    ) -> None:
        self._generator: Any = None
        try:
            self.address_family, *_, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except OSError as error:
            raise EffortError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        settings = argparse.Namespace(**_SETTINGS, **defaults)
        cache = server.LRUPromptCache(settings.prompt_cache_size)
        self._generator = _Generator(_Provider(settings, model, tokenizer), cache)
        self.RequestHandlerClass = functools.partial(_Handler, self._generator)

    def server_close(self) -> None:
        super().server_close()
        if self._generator is not None:
            self._generator.stop_and_join()
