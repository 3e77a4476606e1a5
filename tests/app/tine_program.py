"""Runs build/tine as a user does, through pipes or on a terminal, apart from the real Hub."""

import contextlib
import fcntl
import json
import os
import select
import subprocess
import termios
from pathlib import Path

from support.locations import BUILD

PATIENCE = 30


class Tine:
    def __init__(self, home):
        kept = ("PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "UBSAN_OPTIONS", "CUDA_VISIBLE_DEVICES")
        self.env = {name: os.environ[name] for name in kept if name in os.environ}
        self.env |= {"HOME": str(home), "HF_HUB_OFFLINE": "1", "TERM": "xterm"}
        leaks = Path(__file__).with_name("leaks.txt")
        self.env["LSAN_OPTIONS"] = f"suppressions='{leaks}':print_suppressions=0"
        self.home = home
        self.cache = home / ".cache" / "huggingface" / "hub"

    def use(self, hub):
        self.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}

    def start(self, *words, env=None, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [BUILD / "tine", *map(str, words)],
            env=self.env | {name: str(value) for name, value in (env or {}).items()},
            cwd=self.home,
            **streams | options,
        )

    def __call__(self, *words, feed=b"", status=0, **options):
        process = self.start(*words, **options)
        out, err = process.communicate(feed, timeout=PATIENCE)
        assert process.returncode == status, err.decode()
        assert b"Sanitizer" not in err, err.decode()
        return subprocess.CompletedProcess(words, status, (out or b"").decode(), err.decode())

    def fails(self, *words, status=1, **options):
        """The message of a command that must fail and print no result."""
        result = self(*words, status=status, **options)
        assert result.stdout == ""
        return result.stderr

    def lines(self, *words, **options):
        return [json.loads(line) for line in self(*words, **options).stdout.split("\n")[:-1]]

    def json(self, *words, **options):
        (only,) = self.lines(*words, **options)
        return only

    @contextlib.contextmanager
    def on_terminal(self, *words):
        ours, theirs = os.openpty()
        process = self.start(
            *words,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            process.wait()
            os.close(ours)


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.unread = descriptor, process, b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def read_more(self):
        assert select.select([self.descriptor], [], [], PATIENCE)[0], self.unread
        try:
            data = os.read(self.descriptor, 65536)
        except OSError:  # the program has ended
            data = b""
        self.unread += data
        return bool(data)

    def until(self, text):
        """What is shown up to and including `text`."""
        while text.encode() not in self.unread:
            assert self.read_more(), self.unread
        shown, found, self.unread = self.unread.partition(text.encode())
        return (shown + found).decode()

    def until_exit(self):
        while self.read_more():
            pass
        assert self.process.wait() == 0, self.unread
        return self.unread.decode()
