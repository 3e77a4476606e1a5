"""Seeded images and their files, and the driver that runs src/image on them."""

import base64
import io
import json
import struct
import subprocess
import zlib

import numpy as np
from PIL import Image
from support.locations import BUILD


def drawing(width, height, mode="RGB", seed=0):
    """Noise on a slope, with enough black and white for a cubic filter to overshoot."""
    random = np.random.default_rng([seed, width, height])
    slope = np.add.outer(np.linspace(0, 100, height), np.linspace(0, 155, width))[..., None]
    values = np.clip(slope + random.normal(0, 90, (height, width, 4)), 0, 255).astype(np.uint8)
    if mode == "CMYK":
        return Image.frombytes(mode, (width, height), values.tobytes())
    return Image.fromarray(values).convert(mode)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def image_part(data):
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def raw_png(width, height, depth=8, colour=0, lines=b"", interlaced=False):
    """For the kinds that Pillow does not write, and for headers that claim any size."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(lines)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def drive(folder, words, files):
    """For each file, the driver's line, with its output as "bytes"."""
    paths = [folder / f"image-{i}" for i in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    done = subprocess.run([BUILD / "image_driver", *map(str, words), *paths], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    return [
        line if "error" in line else line | {"bytes": path.with_suffix(".out").read_bytes()}
        for line, path in zip(lines, paths, strict=True)
    ]
