"""The seeds of image_fuzz. They are put together by hand, since the fuzzers run without Python's packages."""

import struct
import zlib

EXIF = b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 6, 0, 0)
XMP = b'<x tiff:Orientation="7"/>'


def jpeg(components: int, progressive: bool) -> bytes:
    """Has 20 x 24 pixels. Any bits are valid data for its Huffman tables."""

    def segment(marker: int, data: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data

    def scan(ids: range, first: int, last: int) -> bytes:
        tables = b"".join(bytes([i, 0]) for i in ids)
        return segment(0xDA, bytes([len(ids), *tables, first, last, 0])) + bytes(range(0, 250, 3))

    ids = range(1, components + 1)
    sampling = b"".join(bytes([i, 0x22 if i == 1 else 0x11, 0]) for i in ids)
    parts = [
        segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP if progressive else b"Exif\0\0" + EXIF),
        segment(0xDB, b"\0" + b"\x08" * 64),
        segment(0xC2 if progressive else 0xC0, struct.pack(">BHHB", 8, 20, 24, components) + sampling),
        *(segment(0xC4, bytes([table, 1, 1, *bytes(14), 0, 2])) for table in (0x00, 0x10)),
        scan(ids, 0, 0) + scan(ids[:1], 1, 63) if progressive else scan(ids, 0, 63),
    ]
    return b"\xff\xd8" + b"".join(parts) + b"\xff\xd9"


def png(depth: int, color_type: int, interlaced: bool, extra: dict[bytes, bytes]) -> bytes:
    header = struct.pack(">IIBBBBB", 9, 5, depth, color_type, 0, 0, interlaced)
    chunks = {b"IHDR": header, **extra, b"IDAT": zlib.compress(bytes([0, 1, 2, 3, 4]) * 80), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def gif(interlaced: bool) -> bytes:
    """Has a frame of 9 x 4 pixels inside its canvas. With 7 bits a pixel, each LZW code is a byte."""
    screen = struct.pack("<HHBBB", 7, 12, 0x81, 0, 0) + bytes(range(12))
    frame = b"," + struct.pack("<HHHHB", 1, 2, 4, 9, 0x40 * interlaced)
    codes = bytes([128, *range(36), 129])
    return b"GIF89a" + screen + b"!\xf9\4\1\0\0\2\0" + frame + bytes([7, len(codes)]) + codes + b"\0;"


def webps() -> dict[str, bytes]:
    """The frames have 4 x 4 pixels."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return kind + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)

    def triples(*values: int) -> bytes:
        return b"".join(value.to_bytes(3, "little") for value in values)

    lossy = chunk(b"VP8 ", triples(32 << 5 | 0x10) + b"\x9d\x01\x2a\4\0\4\0" + bytes(64))
    one_symbol_codes = sum((0b101 | 90 << 3) << (3 + 11 * i) for i in range(4)) | 1 << 47
    lossless = chunk(b"VP8L", b"\x2f" + struct.pack("<IQ", 3 | 3 << 14 | 1 << 28, one_symbol_codes))
    alpha = chunk(b"VP8X", b"\x18\0\0\0" + triples(3, 3)) + chunk(b"ALPH", bytes(range(17)))
    canvas = chunk(b"VP8X", b"\x16\0\0\0" + triples(8, 9)) + chunk(b"ANIM", bytes(6))
    contents = {
        "lossy": lossy,
        "lossless": lossless,
        "alpha": alpha + lossy + chunk(b"EXIF", EXIF),
        "animated": canvas + chunk(b"ANMF", triples(1, 2, 3, 3, 9) + b"\0" + lossless) + chunk(b"XMP ", XMP),
    }
    return {f"{name}.webp": chunk(b"RIFF", b"WEBP" + content) for name, content in contents.items()}


def image_seeds() -> dict[str, bytes]:
    profile = b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n26\n" + EXIF.hex().encode())
    seeds = {
        "grey.jpg": jpeg(1, False),
        "progressive.jpg": jpeg(3, True),
        "cmyk.jpg": jpeg(4, False),
        "palette.png": png(2, 3, True, {b"PLTE": bytes(range(12)), b"tRNS": b"\0\x80", b"eXIf": EXIF}),
        "grey.png": png(4, 0, False, {b"tRNS": b"\0\1", b"zTXt": profile}),
        "rgba.png": png(16, 6, False, {b"iTXt": b"XML:com.adobe.xmp\0\0\0\0\0" + XMP}),
        "plain.gif": gif(False),
        "interlaced.gif": gif(True),
    }
    return {f"image/{name}": content for name, content in (seeds | webps()).items()}
