"""Decoding and resizing of pictures, against Pillow."""

import io
import random
import re
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

FILTERS = [Image.Resampling.LANCZOS, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]
PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by color type
# For each pass: its first row and column, and the steps between its rows and its columns.
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


class RefusedError(Exception):
    pass


class Probe:
    def __init__(self, process, folder):
        self.process, self.file = process, folder / "picture"

    def ask(self, step, data, *arguments):
        """Returns the size and the pixels."""
        self.file.unlink(missing_ok=True)
        self.file.write_bytes(data)
        self.process.stdin.write(f'{step} "{self.file}" {" ".join(map(str, arguments))}\n'.encode())
        self.process.stdin.flush()
        kind, rest = self.process.stdout.readline().decode().rstrip().split(" ", 1)
        if kind == "error":
            raise RefusedError(rest)
        height, width, _, count = rest.split()
        return (int(height), int(width)), np.frombuffer(self.process.stdout.read(int(count)), np.uint8)

    def decode(self, data):
        size, pixels = self.ask("decode", data)
        assert self.ask("size", data)[0] == size
        return pixels.reshape(*size, 3)

    def check(self, data):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        np.testing.assert_array_equal(self.decode(data), np.asarray(expected))

    def check_resize(self, image, height, width, resample):
        size, pixels = self.ask("resize", saved(image, "PNG", compress_level=0), height, width, int(resample))
        np.testing.assert_array_equal(pixels.reshape(*size, 3), image.resize((width, height), resample))

    def refuses(self, data, message, steps=("size", "decode")):
        for step in steps:
            with pytest.raises(RefusedError, match=message):
                self.ask(step, data)

    def peak_mib(self):
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) >> 10
        )


@pytest.fixture
def probe(build, tmp_path):
    pipe = subprocess.PIPE
    with subprocess.Popen([build / "image_probe"], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        yield Probe(process, tmp_path)
        assert process.communicate(timeout=10) == (b"", b"")  # the libraries print nothing
    assert process.returncode == 0


def noise(mode="RGB", height=37, width=53, seed=0):
    if mode in ("P", "1"):
        return noise("RGB", height, width, seed).convert(mode)
    count = height * width * Image.getmodebands(mode)
    return Image.frombytes(mode, (width, height), random.Random(seed).randbytes(count))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation, order=">", kind="H"):
    """An EXIF record with another entry before the orientation."""
    value = struct.pack(order + kind, orientation).ljust(4, b"\0")
    entries = struct.pack(order + "HHIIHHI", 0x0100, 4, 1, 53, 0x0112, {"H": 3, "I": 4}[kind], 1) + value
    start = (b"MM" if order == ">" else b"II") + struct.pack(order + "HIH", 42, 8, 2)
    return b"Exif\0\0" + start + entries + bytes(4)


def patched(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(samples, depth, color_type, interlaced=False, before=b"", after=b""):
    """Writes the kinds of PNG that Pillow only reads. The samples are [height, width, channels]."""
    rows = b""
    for top, left, down, right in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for row in samples[top::down, left::right]:
            bits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
            rows += b"\0" + np.packbits(bits).tobytes() if row.size else b""
    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], depth, color_type, 0, 0, interlaced)
    chunks = png_chunk(b"IHDR", header) + before + png_chunk(b"IDAT", zlib.compress(rows)) + after
    return b"\x89PNG\r\n\x1a\n" + chunks + png_chunk(b"IEND", b"")


def random_samples(depth, channels, height=11, width=13):
    return np.random.default_rng(depth).integers(0, 1 << depth, (height, width, channels))


def claiming(kind, height, width):
    """A small file whose header has this size."""
    if kind in ("JPEG", "progressive"):
        data = saved(noise(), "JPEG", progressive=kind == "progressive")
        return patched(
            data, re.search(b"\xff[\xc0\xc2]", data).start() + 5, struct.pack(">HH", height, width)
        )
    if kind in ("PNG", "interlaced"):
        data = png(np.zeros((600, 600, 1), int), 8, 0, kind == "interlaced")
        return patched(data, 16, struct.pack(">II", width, height))
    if kind == "GIF":
        data = saved(noise("1"), "GIF")
        return data.replace(struct.pack("<HH", 53, 37), struct.pack("<HH", width, height))
    return patched(saved(noise(), "WEBP"), 26, struct.pack("<HH", width, height))


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg(probe, progressive):
    for mode in ("RGB", "L", "CMYK"):
        for subsampling in (0, 1, 2):
            for size in ((37, 53), (1, 1), (16, 3)):
                probe.check(
                    saved(noise(mode, *size), "JPEG", progressive=progressive, subsampling=subsampling)
                )
    probe.check(saved(noise(), "JPEG", progressive=progressive, keep_rgb=True))
    probe.check(saved(noise(), "JPEG", progressive=progressive, restart_marker_blocks=2))


def test_jpeg_inks(probe):
    data = saved(noise("CMYK", 200, 200), "JPEG", quality=100)
    probe.check(data)
    probe.check(patched(data, data.index(b"Adobe") + 11, b"\2"))  # YCCK
    probe.check(data.replace(b"Adobe", b"Other"))


def test_jpeg_with_harmless_faults(probe):
    data = saved(noise(), "JPEG")
    probe.check(data + b"garbage\xff\xd8\xff\xda" * 9)
    probe.check(data.replace(b"\xff\xc0", b"stray\xff\xc0", 1))
    probe.check(data[:-2] + b"stray bytes" + data[-2:])
    probe.check(data[:-12] + data[-2:])  # the last block lacks bits
    probe.check(data.replace(b"JFIF\0\1", b"JFIF\0\7"))


@pytest.mark.parametrize("kind, mode", [("MPO", "RGB"), ("PNG", "RGBA"), ("WEBP", "RGBA"), ("GIF", "P")])
def test_first_frame(probe, kind, mode):
    probe.check(saved(noise(mode), kind, save_all=True, append_images=[noise(mode, seed=1)]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation(probe, kind):
    image = noise(height=67, width=70)
    for orientation in range(10):
        for order in "<>":
            probe.check(saved(image, kind, exif=exif(orientation, order)))
    probe.check(saved(image, kind, exif=exif(6, kind="I")))


def test_orientation_in_other_places(probe):
    for xmp in ('<a tiff:Orientation="6"/>', "<tiff:Orientation>3</tiff:Orientation>"):
        for kind in ("JPEG", "WEBP"):
            probe.check(saved(noise(), kind, xmp=xmp.encode()))
            probe.check(saved(noise(), kind, xmp=xmp.encode(), exif=exif(1)))
        for compressed in (False, True):
            packet, profile = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
            packet.add_itxt("XML:com.adobe.xmp", xmp, zip=compressed)
            digits = exif(8).hex("\n", 9)
            profile.add_text("Raw profile type exif", f"\nexif\n  44\n{digits}\n", zip=compressed)
            for texts in (packet, profile):
                probe.check(saved(noise(), "PNG", pnginfo=texts))
    probe.check(png(random_samples(8, 3), 8, 2, after=png_chunk(b"eXIf", exif(5)[6:])))


def test_damaged_exif_means_upright(probe):
    cut = [exif(6)[:length] for length in range(6, 40)]
    for record in cut + [patched(exif(6), offset, b"\xff") for offset in (6, 9, 10, 31, 32)]:
        assert probe.decode(saved(noise(), "JPEG", exif=record)).shape == (37, 53, 3)


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(
    "color_type, depths", [(0, [1, 2, 4, 8]), (2, [8, 16]), (3, [1, 2, 4, 8]), (4, [8, 16]), (6, [8, 16])]
)
def test_png(probe, color_type, depths, interlaced):
    for depth in depths:
        for size in ((11, 13), (1, 1), (2, 5), (9, 1)):
            samples = random_samples(depth, PNG_CHANNELS[color_type], *size)
            samples[-1, -1] = 0
            palette, keys = b"", []
            if color_type == 3:
                palette = png_chunk(b"PLTE", random.Random(0).randbytes(3 << depth))
                keys = [b"\xff\0", random.Random(1).randbytes(1 << depth)]
            elif color_type in (0, 2):
                keys = [samples[i, i].astype(">u2").tobytes() for i in (0, -1)]
            for transparency in [b""] + [png_chunk(b"tRNS", key) for key in keys]:
                probe.check(png(samples, depth, color_type, interlaced, palette + transparency))


def test_16_bit_grey_is_scaled(probe):
    samples = random_samples(16, 1)
    expected = np.repeat(samples >> 8, 3, axis=2)
    np.testing.assert_array_equal(probe.decode(png(samples, 16, 0)), expected)
    expected[0, 0] = 255
    key = png_chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())
    np.testing.assert_array_equal(probe.decode(png(samples, 16, 0, before=key)), expected)


def test_every_value_with_every_alpha(probe):
    probe.check(saved(Image.fromarray(np.dstack(np.mgrid[:256, :256]).astype(np.uint8)), "PNG"))


def test_png_with_harmless_faults(probe):
    data = saved(noise(), "PNG")
    probe.check(data + b"garbage" * 9)
    probe.check(data[:-12])  # no IEND
    probe.check(patched(data, len(data) - 16, bytes(4)))  # the pixels' CRC
    probe.check(saved(noise(), "PNG", icc_profile=b"not a profile"))
    probe.check(png(random_samples(8, 3), 8, 2, before=png_chunk(b"gAMA", struct.pack(">I", 20000))))
    probe.check(png(random_samples(4, 1), 4, 3, before=png_chunk(b"PLTE", bytes(range(90, 99)))))


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_webp(probe, mode, lossless):
    probe.check(saved(noise(mode), "WEBP", lossless=lossless))
    probe.check(saved(noise(mode, 1, 1), "WEBP", lossless=lossless) + b"garbage")
    data = saved(noise(mode), "WEBP", lossless=lossless, save_all=True, append_images=[noise(mode, seed=1)])
    data = patched(data, 24, b"\x50\0\0\x40\0\0")  # a larger canvas
    probe.check(patched(data, data.index(b"ANMF") + 8, b"\3\0\0\5\0\0"))  # the first frame's offset


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("options", [{}, {"transparency": 40, "comment": b"a" * 600}])
def test_gif(probe, interlace, options):
    for mode in ("L", "1", "P"):
        data = saved(noise(mode), "GIF", interlace=interlace, **options)
        probe.check(data)
    probe.check(saved(noise("P"), "GIF", interlace=interlace, include_color_table=True, **options))
    frame = data.index(b",\0\0\0\0" + struct.pack("<HH", 53, 37))
    moved = patched(data, frame + 1, struct.pack("<HH", 5, 3))
    probe.check(moved)  # the frame crosses the canvas's edge
    probe.check(patched(moved, 6, struct.pack("<HH", 70, 60)))
    probe.check(data[:frame] + b"\0" + data[frame:-1])  # a stray byte, and no trailer
    probe.check(data[:10] + b"\0\0\0" + data[13 + (6 << (data[10] & 7)) :])  # no table of colors


@pytest.mark.parametrize(
    "name, options", [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WebP", {}), ("GIF", {})]
)
def test_truncated_files(probe, name, options):
    data = saved(noise(), name, exif=exif(1), **options)
    probe.refuses(data[:12], f"^the {name} is cut short; send the whole file$")
    for length in [*range(13, 90), *range(90, len(data) - 20, 97)]:
        probe.refuses(data[:length], f"the {name} is cut short", ["decode"])


def test_damaged_files(probe):
    data = saved(noise(), "JPEG")
    probe.refuses(data[: len(data) // 2] + b"\xff\xd9", "the JPEG is cut short", ["decode"])
    probe.refuses(claiming("JPEG", 0, 5), r"the JPEG cannot be decoded \(Empty JPEG image.*\); save it again")
    probe.refuses(claiming("PNG", 0, 5), "the PNG cannot be decoded .its size is invalid")
    probe.refuses(patched(saved(noise(), "PNG"), 41, bytes(9)), "the PNG cannot be decoded .IDAT", ["decode"])
    probe.refuses(patched(saved(noise(), "WEBP"), 20, bytes(9)), "the WebP cannot be decoded")
    probe.refuses(b"GIF89a\1\0\1\0\0\0\0;", "the GIF cannot be decoded .it has no frame")
    probe.refuses(claiming("GIF", 0, 5), "the GIF cannot be decoded .its first frame is empty")


def test_other_formats_are_named(probe):
    files = {
        "a HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        "an AVIF": b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif",
        "a BMP": saved(noise(), "BMP"),
        "a TIFF": saved(noise(), "TIFF"),
        "a PDF": saved(noise(), "PDF"),
        "a JPEG XL": b"\0\0\0\x0cJXL \r\n\x87\n",
        "an SVG": b'<?xml version="1.0"?>\n<svg></svg>',
    }
    for name, data in files.items():
        probe.refuses(data, f"^it is {name} file; convert it to JPEG, PNG, WebP or GIF$")
    probe.refuses(b"", "it is empty")
    for data in (b"\xff", b"RIFF", b"BMW makes cars and motorcycles"):
        probe.refuses(data, "its format is unknown; send a JPEG")


def test_limits(probe):
    probe.refuses(
        saved(noise(), "PNG").ljust((64 << 20) + 1), "it has 67108865 bytes, and the limit is 64 MiB"
    )
    for kind in ("JPEG", "PNG", "GIF"):
        assert probe.ask("size", claiming(kind, 16384, 16384).ljust(1 << 18))[0] == (16384, 16384)
        probe.refuses(
            claiming(kind, 16385, 16384), "16384 pixels wide and 16385 high, .* are 268435456 in all"
        )
    probe.refuses(claiming("PNG", 2**31 - 1, 2**31 - 1), "scale it down")
    probe.refuses(claiming("PNG", 1, 1_000_001), "1000000 on an edge")
    probe.check(saved(Image.new("L", (1_000_000, 1), 9), "PNG"))


@pytest.mark.parametrize("kind", ["JPEG", "progressive", "PNG", "interlaced", "GIF", "WEBP"])
def test_a_false_size_takes_little_memory(probe, build, kind):
    data = claiming(kind, 16000, 16000)
    probe.refuses(data, f"16000 high in only {len(data)} bytes")
    probe.refuses(data.ljust(1 << 18), "cut short|cannot be decoded", ["decode"])
    assert "sanitized" in build.name or probe.peak_mib() < 100


def test_scans_of_a_progressive_jpeg(probe):
    data = saved(noise("L"), "JPEG", progressive=True)
    last = data[data.rindex(b"\xff\xda") : -2]
    probe.refuses(data[:-2] + last * 5000 + data[-2:], "the JPEG has more than 100 scans", ["decode"])
    first = data.index(b"\xff\xda")
    without_dc = data[:first] + data[data.index(b"\xff\xc4", first) :]
    probe.refuses(without_dc, "Inconsistent progression", ["decode"])


@pytest.mark.parametrize("resample", FILTERS)
def test_resize(probe, resample):
    rng = random.Random(int(resample))
    for seed in range(120):
        height, width, new_height, new_width = (rng.randint(1, rng.choice([6, 40, 200])) for _ in range(4))
        image = noise("RGB", height, width, seed)
        if seed % 2:  # black and white overshoot the most
            image = image.point(lambda value: 255 * (value > 127))
        probe.check_resize(image, new_height, new_width, resample)
    # An edge that keeps its length, and both sides of the rule for which pass is first.
    for size in ((37, 53), (37, 20), (90, 53), (27, 48), (26, 48), (36, 60)):
        probe.check_resize(noise(), *size, resample)


@pytest.mark.parametrize("resample", FILTERS)
def test_resize_extreme_shapes(probe, build, resample):
    for before, after in [((1, 60000), (60000, 1)), ((60000, 1), (1, 60000)), ((9000, 7), (300, 5))]:
        probe.check_resize(noise("RGB", *before), *after, resample)
    assert "sanitized" in build.name or probe.peak_mib() < 50


def test_resize_a_photo(probe):
    probe.check_resize(noise("RGB", 480, 640), 1536, 2048, Image.Resampling.LANCZOS)
