"""Compiling with numba: where its results are kept, and telling the user about the wait."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import event


@contextlib.contextmanager
def announcing(say: Callable[[str], None]) -> Iterator[None]:
    class Listener(event.Listener):
        said = False

        def on_start(self, _: Any) -> None:
            if not self.said:
                self.said = True
                say("compiling the kernels for this CPU")

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield
