"""Tine's tokenizer, reached through driver.c."""

import json
import os
import struct
import subprocess
from array import array

from support.locations import BUILD

LOAD, ENCODE, DECODE, FIND, FAIL_ALLOCATION, ENCODE_SEGMENTS = range(6)


class Refused(Exception):
    """A call that failed, with Tine's message."""


class Driver:
    def __init__(self, folder):
        self.folder = folder
        self.process = subprocess.Popen(
            [BUILD / "tokenizer_driver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def call(self, command, body, flags=0):
        self.process.stdin.write(struct.pack("3I", command, flags, len(body)) + body)
        self.process.stdin.flush()
        head = self.process.stdout.read(8)
        assert len(head) == 8, "the driver crashed"
        status, length = struct.unpack("2I", head)
        answer = self.process.stdout.read(length)
        if status != 0:
            raise Refused(answer.decode())
        return answer

    def load_folder(self, folder):
        """Returns the tokenizer's size."""
        return array("i", self.call(LOAD, os.fsencode(folder)))[0]

    def load(self, description):
        """Loads a tokenizer.json, given as text or as a dict."""
        text = description if isinstance(description, str) else json.dumps(description)
        (self.folder / "tokenizer.json").write_text(text, encoding="utf-8")
        return self.load_folder(self.folder)

    def fail_allocation(self, number):
        """Makes one later allocation fail; 1 is the next, and 0 is none."""
        self.call(FAIL_ALLOCATION, b"", number)

    def find(self, token):
        return array("i", self.call(FIND, token.encode()))[0]

    def encode(self, text, post_process=True):
        body = text if isinstance(text, bytes) else text.encode()
        return array("i", self.call(ENCODE, body, int(post_process))).tolist()

    def encode_segments(self, texts, limit=0, cuts_start=False):
        """The ids of one text or two, their segments, and their count before the cut."""
        answer = self.call(ENCODE_SEGMENTS, "\0".join(texts).encode(), 2 * limit + cuts_start)
        whole, *numbers = array("i", answer)
        return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], whole

    def encode_chat(self, *parts):
        """The parts come from the template and from a message in turn."""
        text = "".join(parts).encode()
        flags = b"".join(bytes([i % 2]) * len(part.encode()) for i, part in enumerate(parts))
        return array("i", self.call(ENCODE, text + flags, 2)).tolist()

    def deltas(self, ids, keep_control=True, continues=False):
        """The text after each id, then at the end. Each must be whole UTF-8."""
        answer = self.call(DECODE, array("i", ids).tobytes(), keep_control + 2 * continues)
        return [delta.decode() for delta in answer.split(b"\xff")]

    def decode(self, ids, **options):
        return "".join(self.deltas(ids, **options))
