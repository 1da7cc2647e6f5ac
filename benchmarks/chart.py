"""Draw the ratios that `run.py --json FILE` wrote: python chart.py FILE > chart.svg"""

import json
from html import escape
from pathlib import Path

import common

LEFT, UNIT, ROW, TOP = 200, 400, 26, 56
COLOURS = ("#2b6cb0", "#90c2ee")


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def chart(rows: list[dict]) -> str:
    models, counts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("model", "threads"))
    width, bottom = LEFT + UNIT * max(1.2, *[row["ratio"] for row in rows]) + 50, TOP + ROW * len(models)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append(text(LEFT, 20, "Time over the fastest peer's (shorter is better)", size=14))
    for number, threads in enumerate(counts):
        parts.append(f'<rect x="{LEFT + 110 * number}" y="32" width="10" height="10" fill="{COLOURS[number % 2]}"/>')
        parts.append(text(LEFT + 110 * number + 15, 41, f"{threads} thread{'s' * (threads > 1)}"))
    parts += [text(LEFT - 8, TOP + ROW * number + 15, model, "end") for number, model in enumerate(models)]
    bar = (ROW - 6) / len(counts)
    for row in rows:
        number = counts.index(row["threads"])
        y, length = TOP + ROW * models.index(row["model"]) + bar * number, UNIT * row["ratio"]
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{bar}" fill="{COLOURS[number % 2]}"/>')
        parts.append(text(LEFT + length + 4, y + 9, f"{row['ratio']:.2f}", size=10))
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#c53030" stroke-dasharray="4 3"/>')
    parts.append(text(LEFT + UNIT, bottom + 14, "the fastest peer", "middle"))
    size = f'width="{width:.0f}" height="{bottom + 24}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">', *parts, "</svg>"])


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("file", type=Path)
    print(chart(json.loads(parser.parse_args().file.read_text())))
