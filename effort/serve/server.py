"""The socket and the two threads of the server.

The model stays on the main thread and HTTP goes to another. MLX's streams belong to the thread
that first used them, and one that ends while holding some can abort the process. Ctrl-C also
arrives on the main thread, where it cuts a long prompt short.
"""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable, Iterator

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from effort.errors import EffortError
from effort.serve.app import Api, Rules
from effort.serve.jobs import Dispatcher
from effort.serve.service import Service

_SECONDS_BETWEEN_LOOKS = 0.25  # a signal that lands on another thread does not end a wait
_SECONDS_TO_FINISH = 1  # for replies that are still being sent when the server stops
# The system would take megabytes for a client that has stopped reading, before it told us so.
_SEND_BUFFER_BYTES = 128 << 10


class Port:
    """Claimed before the model loads, so that one in use is said at once."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._asked = host, port
        with self._refusing():
            family, address = _address(host, port)
            # asyncio turns off Nagle's delay only where the protocol is named.
            self.socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            self.socket.bind(address)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f"{self._host} port {self._asked}"
            raise EffortError(f"cannot listen on {where}: {error.strerror}") from None

    @property
    def loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def listen(self) -> str:
        """The API's URL."""
        with self._refusing():
            self.socket.listen()
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self.socket.getsockname()[1]}/v1"


def _address(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    """A lookup can take half a minute on a laptop that is offline, so only a name gets one."""
    with contextlib.suppress(ValueError):
        number = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        if "%" not in host:  # the resolver knows the interface that follows it
            return socket.AF_INET6 if number.version == 6 else socket.AF_INET, (str(number), port)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return family, address


def _impatient_protocol(seconds: float) -> type[H11Protocol]:
    class ImpatientProtocol(H11Protocol):
        """Drops a client that reads nothing for so long. Its request sees it hang up."""

        _dropping: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._drop_unless_it_reads()

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._dropping:
                self._dropping.cancel()

        def _drop_unless_it_reads(self, unsent_before: int | None = None) -> None:
            unsent = self.transport.get_write_buffer_size()
            if unsent == unsent_before:
                self.transport.abort()
            elif unsent:
                self._dropping = self.loop.call_later(seconds, self._drop_unless_it_reads, unsent)

    return ImpatientProtocol


def serve(port: Port, service: Service, rules: Rules, ready: Callable[[str], None]) -> None:
    """Until it is interrupted. `ready` is given the URL."""
    dispatcher = Dispatcher(service.engine)
    config = uvicorn.Config(
        Api(service, dispatcher, rules).app(),
        http=_impatient_protocol(rules.send_timeout),
        lifespan="off",
        ws="none",
        log_config=None,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    server, url = uvicorn.Server(config), port.listen()
    http = threading.Thread(target=server.run, args=([port.socket],), daemon=True)
    http.start()
    try:
        ready(url)
        while http.is_alive():
            dispatcher.step(_SECONDS_BETWEEN_LOOKS)
        raise EffortError("the HTTP server stopped")
    finally:
        dispatcher.close()
        logging.getLogger("uvicorn.error").disabled = True  # of each connection that it cuts
        server.should_exit = True
        http.join(_SECONDS_TO_FINISH + 1)
