"""Streams a chat model's answer through ctypes.

python examples/chat.py build/libtine.so MODEL_FOLDER "Why is the sky blue?"
"""

import ctypes as c
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack

EVENT_DONE = 2


class Error(c.Structure):
    _fields_ = [("status", c.c_int), ("message", c.c_char * 1024)]


class Message(c.Structure):
    _fields_ = [("role", c.c_char_p), ("content", c.c_char_p)]


class Prompt(c.Structure):
    _fields_ = [
        ("messages", c.POINTER(Message)),
        ("message_count", c.c_size_t),
        ("chat_json", c.c_char_p),
        ("text", c.c_char_p),
        ("text_length", c.c_size_t),
        ("tokens", c.POINTER(c.c_int32)),
        ("token_count", c.c_size_t),
    ]


class Request(c.Structure):
    """The start of tine_request: `size` tells the library that the rest is unset."""

    _fields_ = [
        ("size", c.c_size_t),
        ("prompt", Prompt),
        ("max_tokens", c.c_int32),
        ("temperature", c.c_float),
    ]


class Event(c.Structure):
    """The start of tine_event, which the library owns."""

    _fields_ = [
        ("kind", c.c_int),
        ("finish", c.c_int),
        ("text", c.POINTER(c.c_char)),
        ("text_length", c.c_size_t),
        ("token", c.c_int32),
    ]


def chat(library: str, folder: str, text: str) -> Iterator[tuple[int, str]]:
    """Yields each event's token, or -1, with its piece of the answer."""
    tine = c.CDLL(os.path.abspath(library))
    error = Error()

    def check(status: int) -> None:
        if status != 0:
            raise RuntimeError(error.message.decode())

    request = Request()
    tine.tine_request_init(c.byref(request), c.c_size_t(c.sizeof(request)))
    request.prompt = Prompt(messages=c.pointer(Message(b"user", text.encode())), message_count=1)
    request.temperature = 0

    model, stream, event = c.c_void_p(), c.c_void_p(), c.POINTER(Event)()
    with ExitStack() as cleanup:
        check(tine.tine_model_load(c.byref(model), os.fsencode(folder), None, c.byref(error)))
        cleanup.callback(tine.tine_model_free, model)
        check(tine.tine_stream_open(c.byref(stream), model, c.byref(request), c.byref(error)))
        cleanup.callback(tine.tine_stream_close, stream)
        while not event or event.contents.kind != EVENT_DONE:
            check(tine.tine_stream_next(c.byref(event), stream, c.byref(error)))
            piece = c.string_at(event.contents.text, event.contents.text_length)
            yield event.contents.token, piece.decode()


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(f"usage: {sys.argv[0]} LIBRARY MODEL_FOLDER MESSAGE")
    try:
        for _, piece in chat(sys.argv[1], sys.argv[2], sys.argv[3]):
            print(piece, end="", flush=True)
    except RuntimeError as failure:
        sys.exit(str(failure))
    print()


if __name__ == "__main__":
    main()
