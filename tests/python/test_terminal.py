"""What forerun does when it draws on a terminal: the chat's editor and the download bar."""

import os
import pty
import select
import subprocess
import termios
from contextlib import contextmanager

import pytest
from mock_hub import REPO, MockHub
from tiny_models import copy_model


class Terminal:
    def __init__(self, keyboard):
        self.keyboard = keyboard

    def read_until(self, mark):
        shown = b""
        while mark not in shown:
            assert select.select([self.keyboard], [], [], 60)[0], shown
            shown += os.read(self.keyboard, 1)
        return shown.decode(errors="replace")

    def send(self, keys):
        """What is shown up to the next prompt. Echo is read meanwhile, since it would fill the terminal."""
        keys = keys.encode()
        while keys:
            readable, writable, _ = select.select([self.keyboard], [self.keyboard], [], 60)
            assert readable or writable
            if readable:
                os.read(self.keyboard, 4096)
            if writable:
                keys = keys[os.write(self.keyboard, keys) :]
        return self.wait_for_prompt()

    def wait_for_prompt(self):
        shown = self.read_until(b"\r\n\r\n> ")
        assert not termios.tcgetattr(self.keyboard)[3] & termios.ICANON, "a paste could be cut"
        return shown


@contextmanager
def on_terminal(command, columns=80, **env):
    keyboard, terminal = pty.openpty()
    os.set_blocking(keyboard, False)
    termios.tcsetwinsize(terminal, (24, columns))
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C"} | env
    with subprocess.Popen(
        map(str, command), stdin=terminal, stdout=terminal, stderr=terminal, env=env
    ) as process:
        try:
            yield Terminal(keyboard), process
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


def test_messages_can_be_pasted_edited_and_recalled(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    report = "{{ raise_exception('got ' ~ messages[-1].content | tojson) }}"
    (folder / "chat_template.jinja").write_text(report)
    with on_terminal([forerun.path, "run", folder]) as (terminal, _):
        terminal.wait_for_prompt()
        assert r'got "one\n\ttwo\n/exit"' in terminal.send("one\r\ttwo\r/exit\r")
        assert 'got "aéb"' in terminal.send("ab\x1b[Dé\r")
        assert 'got "aéb!"' in terminal.send("\x1b[A!\r")
        assert 'got "/usr/bin"' in terminal.send("/usr/bin\r")
        assert f'got "{"x" * 5000}"' in terminal.send("x" * 5000 + "\r")


def test_commands_and_a_full_context(forerun, tiny):
    with on_terminal([forerun.path, "run", tiny, "--max-tokens", 1]) as (terminal, process):
        terminal.wait_for_prompt()
        shown = terminal.send("/help me\r")
        assert "Type a message" in shown and "tokens/s" not in shown
        assert "tokens/s" in terminal.send("x" * 150 + "\r")
        assert "/clear forgets" in terminal.send("x" * 150 + "\r")
        assert "Type a message" not in terminal.send(" /clear \r")
        assert "tokens/s" in terminal.send("x" * 150 + "\r")
        os.write(terminal.keyboard, b"/exit \r")
        assert process.wait(60) == 0


@pytest.mark.parametrize("columns", [20, 50, 80])
def test_the_download_bar_fits(forerun, tiny, tmp_path, columns):
    hub = MockHub()
    hub.publish({path.name: path.read_bytes() for path in tiny.iterdir()})
    command = [forerun.path, "run", REPO, "a", "--max-tokens", 1]
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    try:
        with on_terminal(command, columns, **env) as (terminal, _):
            shown = terminal.read_until(b"tokens/s")
    finally:
        hub.close()
    bars = [line.removesuffix("\x1b[K") for line in shown.split("\r") if line.endswith("\x1b[K")]
    assert bars and max(map(len, bars)) < columns
    size = (tiny / "config.json").stat().st_size
    assert any(f"100% of {size / 1000:.1f} kB" in bar for bar in bars)
