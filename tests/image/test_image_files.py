"""Decoding, turning and resizing, against Pillow; and files that must be refused."""

import io
import itertools
import random

import numpy as np
import pytest
from drawings import drawing, drive, png_chunk, raw_png, saved
from PIL import Image, ImageOps, PngImagePlugin

KINDS = ["JPEG", "PNG", "WEBP"]
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
ADAM7 += [(0, 1, 1, 2)]


def loaded(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def decoded(folder, files, size=(0, 0), resample=Image.BICUBIC):
    return drive(folder, ["pixels", int(resample), *size], files)


def assert_same(result, expected, note=None):
    assert (result.get("width"), result.get("height")) == expected.size, (note, result.get("error"))
    assert np.array_equal(np.frombuffer(result["bytes"], np.uint8), np.ravel(expected)), note


def assert_like_pillow(folder, files):
    for (name, data), result in zip(files.items(), decoded(folder, [*files.values()]), strict=True):
        assert_same(result, loaded(data), note=name)


def deep_samples(channels):
    return np.random.default_rng(0).integers(0, 65536, (11, 13, channels)).astype(">u2")


def lines_of(samples):
    return b"".join(b"\0" + row.tobytes() for row in samples)


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x10F], tags[0x112] = "maker", orientation
    return tags.tobytes()


def test_jpeg(tmp_path):
    colour = drawing(53, 37)
    plain = saved(colour, "JPEG")
    files = {
        f"subsampling {kind}, progressive {progressive}": saved(
            colour, "JPEG", subsampling=kind, progressive=progressive
        )
        for kind, progressive in itertools.product([0, 1, 2], [False, True])
    }
    inks = saved(drawing(53, 37, "CMYK"), "JPEG")
    transform = inks.index(b"Adobe") + 11
    files |= {
        "grey": saved(colour.convert("L"), "JPEG"),
        "CMYK": inks,
        "YCCK": inks[:transform] + b"\2" + inks[transform + 1 :],
        "RGB": saved(colour, "JPEG", keep_rgb=True),
        "restarts": saved(colour, "JPEG", restart_marker_rows=1),
        "two pictures": saved(colour, "MPO", save_all=True, append_images=[drawing(9, 9)]),
        "stray bytes": plain.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        "a video after it": plain + b"\0\0\0\x18ftypmp42",
        "one pixel": saved(drawing(1, 1), "JPEG"),
    }
    assert_like_pillow(tmp_path, files)


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_png(tmp_path):
    colour = drawing(53, 37)
    files = {mode: saved(drawing(53, 37, mode)) for mode in ["1", "L", "LA", "RGB", "RGBA"]}
    files |= {f"{n} colours": saved(colour.quantize(n)) for n in [2, 4, 16, 200]}
    samples = np.asarray(colour)
    passes = b"".join(lines_of(samples[y::down, x::across]) for x, y, across, down in ADAM7)
    plain = saved(colour)
    files |= {
        "clear colours": saved(colour.quantize(16), transparency=bytes(range(0, 160, 10))),
        "a clear grey": saved(colour.convert("L"), transparency=255),
        "2-bit grey": raw_png(4, 2, 2, 0, b"\0\x1b\0\xe4"),
        "interlaced": raw_png(53, 37, 8, 2, passes, interlaced=True),
        "gamma": plain[:33] + png_chunk(b"gAMA", b"\0\1\0\0") + plain[33:],
        "animated": saved(colour, save_all=True, append_images=[drawing(53, 37, seed=1)]),
    }
    for kind, channels in [(4, 2), (2, 3), (6, 4)]:
        files[f"16-bit {kind}"] = raw_png(13, 11, 16, kind, lines_of(deep_samples(channels)))
    assert_like_pillow(tmp_path, files)


def test_16_bit_grey_keeps_its_shades(tmp_path):
    """Pillow makes all but the darkest of them white."""
    samples = deep_samples(1)
    (result,) = decoded(tmp_path, [raw_png(13, 11, 16, 0, lines_of(samples))])
    assert_same(result, Image.fromarray((samples[..., 0] >> 8).astype(np.uint8)).convert("RGB"))


def test_webp(tmp_path):
    files = {
        f"{mode}, lossless {lossless}": saved(drawing(53, 37, mode), "WEBP", lossless=lossless)
        for mode, lossless in itertools.product(["RGB", "RGBA", "L"], [False, True])
    }
    inset = Image.new("RGBA", (53, 37))
    inset.paste(drawing(20, 10), (8, 6))
    files["animated"] = saved(inset, "WEBP", save_all=True, append_images=[drawing(53, 37)])
    assert_like_pillow(tmp_path, files)


def test_orientation(tmp_path):
    image = drawing(70, 37)
    files = {
        (kind, turn, endian): saved(image, kind, exif=exif(turn, endian))
        for kind, turn, endian in itertools.product(KINDS, range(10), "<>")
    }
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>8</tiff:Orientation>")
    plain = saved(image)
    files |= {
        "JPEG's XMP": saved(image, "JPEG", xmp=xmp),
        "WebP's XMP": saved(image, "WEBP", xmp=xmp),
        "PNG's XMP": saved(image, pnginfo=text),
        "EXIF before XMP": saved(image, "JPEG", xmp=xmp, exif=exif(1)),
        "after the pixels": plain[:-12] + png_chunk(b"eXIf", exif(6)[6:]) + plain[-12:],
    }
    assert_like_pillow(tmp_path, files)


def test_cut_metadata_leaves_the_image_as_it_is(tmp_path):
    image, block = drawing(9, 5), exif(6)[6:]
    plain = saved(image)
    files = [plain[:33] + png_chunk(b"eXIf", block[:n]) + plain[33:] for n in range(32)]
    for result in decoded(tmp_path, files):
        assert_same(result, image)


@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC])
@pytest.mark.parametrize("size", [(64, 96), (33, 7), (1, 1)])
def test_resizing_gives_pillows_bytes(tmp_path, size, resample):
    shapes = [
        (1, 1),
        (5, 300),
        (301, 2),
        (64, 50),
        (97, 96),
        (431, 333),
        (2, 1000),
        (74, 116),
        (74, 117),
    ]
    files = [saved(drawing(*shape)) for shape in shapes]
    files += [saved(drawing(131, 75), exif=exif(turn)) for turn in range(2, 9)]
    for data, result in zip(files, decoded(tmp_path, files, size, resample), strict=True):
        assert_same(result, loaded(data).resize(size, resample), note=loaded(data).size)


def samples_to_damage():
    image = drawing(48, 40)
    return [
        saved(image, "JPEG", exif=exif(6)),
        saved(image, "JPEG", progressive=True),
        saved(image, exif=exif(6)),
        saved(image, "WEBP", exif=exif(6)),
        saved(image, "WEBP", lossless=True),
    ]


def test_a_cut_file_is_refused_or_whole(tmp_path):
    for data in samples_to_damage():
        ends = [*range(12, 60, 3), *range(60, len(data), len(data) // 25)]
        ends += [at for at in range(len(data)) if data[at : at + 2] == b"\xff\xda"]
        results = decoded(tmp_path, [data[:end] for end in ends])
        assert "file cannot be read" in results[len(results) // 2]["error"]
        for end, result in zip(ends, results, strict=True):
            if "error" not in result:
                assert_same(result, loaded(data), note=end)


def test_lost_pixels_are_refused(tmp_path):
    jpeg, _, png, *_ = samples_to_damage()
    flipped = png[:-100] + bytes([png[-100] ^ 1]) + png[-99:]
    files = [jpeg[:-300] + b"\xff\xd9", flipped, raw_png(9, 9, lines=bytes(80))]
    assert ["cannot be read" in result["error"] for result in decoded(tmp_path, files)] == [
        True
    ] * 3


def test_damage_at_random_breaks_nothing(tmp_path):
    chooser = random.Random(0)
    files = []
    for data in samples_to_damage() * 30:
        changed = bytearray(data)
        changed[chooser.randrange(chooser.choice([80, len(data)]))] = chooser.randrange(256)
        files.append(changed)
    assert len(decoded(tmp_path, files, (8, 8))) == len(files)


def test_refusals_say_why(tmp_path):
    image = drawing(8, 8)
    scans = saved(image.convert("L"), "JPEG", progressive=True)
    start = scans.index(b"\xff\xda")
    whole_means = scans[start : start + 9] + b"\0" + bytes(8)
    causes = {
        b"": "the image is empty",
        b"hello": "not a JPEG, PNG or WebP file",
        saved(image, "GIF"): "in GIF format",
        saved(image, "BMP"): "in BMP format",
        saved(image, "TIFF"): "in TIFF format",
        b"\0\0\0\x18ftypheic": "in HEIC format",
        raw_png(70_000, 1): "70000 by 1 pixels, and the limit for a side is 65535",
        scans[:start] + whole_means * 101 + b"\xff\xd9": "it has over 100 scans",
    }
    for cause, result in zip(causes.values(), decoded(tmp_path, [*causes]), strict=True):
        assert cause in result["error"]
