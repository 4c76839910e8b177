"""The acceptance table as text and as a plot."""

from .acceptance import Depth

BAR_PITCH = 70
BAR_HEIGHT = 200  # for an acceptance of 1
BASELINE = 250
MARGIN = 130


def as_text(table: list[Depth]) -> str:
    lines = ["depth    tried  accepted  tokens per round with a chain this deep"]
    lines += [f"{r.depth:5} {r.tried:8,} {r.acceptance:9.3f} {r.tokens_per_round:6.2f}" for r in table]
    return "\n".join(lines)


def as_svg(table: list[Depth]) -> str:
    def label(x: float, y: float, text: object, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'

    width = MARGIN + BAR_PITCH * len(table)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="310" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>',
        label(width / 2, 22, "Held-out acceptance, given that all earlier drafts were accepted"),
        label(10, BASELINE + 20, "depth", "start"),
        label(10, BASELINE + 42, "tokens per round", "start"),
    ]
    for row in table:
        x, height = MARGIN + BAR_PITCH * (row.depth - 0.5), BAR_HEIGHT * row.acceptance
        parts += [
            f'<rect x="{x - 24}" y="{BASELINE - height:.1f}" width="48" height="{height:.1f}" fill="teal"/>',
            label(x, BASELINE - height - 6, f"{row.acceptance:.2f}"),
            label(x, BASELINE + 20, row.depth),
            label(x, BASELINE + 42, f"{row.tokens_per_round:.2f}"),
        ]
    return "\n".join([*parts, "</svg>\n"])
