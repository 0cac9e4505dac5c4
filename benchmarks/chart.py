"""Draws the README's chart."""

from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.race import INTO_POSTGRES, RATIO

PATH = Path(__file__).parent.parent / "docs" / "images" / "speed.svg"
BARS = {
    "load": "Load",
    "bulk": "Bulk inserts",
    "tls": "Bulk inserts over TLS",
    "oltp": "Small transactions",
    "small_tables": "200 small tables",
    "wide_rows": "300 columns",
    "large_values": "100 kB values",
}
WIDTH = 640
LEFT = 170
TOP = 44
ROW = 28


def draw(results):
    ratios = {label: results[name][INTO_POSTGRES][RATIO] for name, label in BARS.items()}
    scale = (WIDTH - LEFT - 60) / max(1, *ratios.values())
    bottom = TOP + ROW * len(ratios)
    shapes = [_text(16, 26, "PostgreSQL to PostgreSQL: speed against its own subscription", 'font-weight="bold"')]
    for row, (label, ratio) in enumerate(ratios.items()):
        top = TOP + ROW * row
        length = round(ratio * scale)
        shapes += [
            _text(LEFT - 10, top + 15, label, 'text-anchor="end"'),
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="20" rx="3" fill="#1f77b4"/>',
            _text(LEFT + max(length, round(scale)) + 8, top + 15, f"{ratio:.2f}×"),
        ]
    peer = LEFT + round(scale)
    shapes += [
        f'<path d="M{peer} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        _text(peer, bottom + 16, "the subscription", 'text-anchor="middle"'),
    ]
    frame = f'width="{WIDTH}" height="{bottom + 30}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="14">'
    PATH.write_text("\n".join([start, f'<rect {frame} fill="#fff"/>', *shapes, "</svg>\n"]), encoding="utf-8")


def _text(x, y, words, style=""):
    return f'<text x="{x}" y="{y}" fill="#222" {style}>{escape(words)}</text>'
