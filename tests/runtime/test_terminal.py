"""`effort chat` on a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests import models
from tests.scripts import follow

# The terminal has to be the process's own for Ctrl-C to become a signal.
_AT_A_TERMINAL = """
import os, signal, sys
os.login_tty(int(sys.argv.pop(1)))
signal.signal(signal.SIGINT, signal.default_int_handler)
from effort.cli import start
start("chat")
"""
_READY = r"\x1b\[\?2004h"  # the editor asks for pastes to be marked
_FIGURES = (
    r"\x1b\[2mprompt: (\d+) tokens[^\n]*reply: (\d+) tokens, [\d.]+ tokens/s; share read: (\d\.\d)"
)


class Terminal:
    def __init__(self, master):
        self._master, self._unread = master, ""

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, pattern):
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self._master], [], [], 120)[0], self._unread[-2000:]
            self._unread += os.read(self._master, 1 << 16).decode(errors="replace")
        self._unread = self._unread[found.end() :]
        return found

    def enter(self, keys):
        self.until(_READY)
        self.type(keys + "\r")

    def interrupt_reply(self):
        """The prompt's tokens that were read, the reply's tokens, and the share read."""
        self.until(r"Z\\x1bZ")  # the escape is spelled out
        self.type("\x03")
        read, written, share = self.until(_FIGURES).groups()
        return int(read), int(written), share


@pytest.fixture
def chat(tmp_path):
    """With a model that says Z and an escape, over and over."""
    folder = models.save(tmp_path, num_hidden_layers=1, max_position_embeddings=100_000)
    newline, z, escape = AutoTokenizer.from_pretrained(folder).encode("\nZ\x1b")
    follow(folder, {newline: z, z: escape, escape: z})
    master, slave = pty.openpty()
    flags = "--model", folder, "--max-tokens", "90000", "--threads", "1"
    command = [sys.executable, "-c", _AT_A_TERMINAL, str(slave), *flags]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
    with subprocess.Popen(command, pass_fds=[slave], env=environment) as process:
        os.close(slave)
        try:
            yield Terminal(master), process, AutoTokenizer.from_pretrained(folder)
        finally:
            process.kill()
            os.close(master)


def test_a_conversation_at_a_terminal(chat):
    terminal, process, tokenizer = chat

    def length(*lines):
        return len(tokenizer.encode("".join(f"{line}\n" for line in lines)))

    terminal.enter("fx\x1b[Do")  # the left arrow
    read, written, share = terminal.interrupt_reply()
    assert (read, share) == (length("user: fox"), "1.0") and written < 90000

    # Ctrl-C kept the conversation, and the up arrow brings the message back.
    terminal.until(_READY)
    terminal.type("never mind\x03")
    terminal.enter("\x1b[A")
    reply = ("Z\x1b" * written)[:written]
    assert terminal.interrupt_reply()[0] == length("user: fox", f"assistant: {reply}", "user: fox")

    terminal.enter("/retry 0.5")
    assert terminal.interrupt_reply()[::2] == (1, "0.5")  # the same prompt, from the cache

    block = "/usr is a path\n" + " quick" * 700 + "\n  the end"
    assert len(block) > 4096
    terminal.enter("/reset")
    terminal.enter("\x1b[200~" + block.replace("\n", "\r") + "\x1b[201~")
    assert terminal.interrupt_reply()[::2] == (length(f"user: {block}"), "1.0")

    terminal.until(_READY)
    terminal.type("\x04")
    terminal.until(r"\x1b\[\?2004l")
    assert process.wait(60) == 0
