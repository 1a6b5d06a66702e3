"""Draw, as SVG, how each row that has a target compares with its peers."""

import math
import re
from html import escape

from results import Result, compute_ratio, read_results

LEFT, WIDTH, TOP, STEP = 400, 860, 56, 20
TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50)
NODE_PREFIXES = ("Node", "Express", "Fastify", "NestJS", "Koa", "Hono", "Fetch", "attempt")
MET, MISSED = "#1a7f37", "#bc4c00"


def get_x(ratio: float) -> float:
    """Return the x of a ratio, on a logarithmic scale."""
    fraction = math.log(min(max(ratio, 0.15), 100) / 0.15) / math.log(100 / 0.15)
    return round(LEFT + fraction * (WIDTH - LEFT - 16), 1)


def render_text(x: float, y: float, label: str, anchor: str = "start") -> str:
    """Return a label."""
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(label)}</text>'


def render_vertical_line(ratio: float, top: float, length: float, colour: str) -> str:
    """Return a vertical line at a ratio."""
    return f'<path d="M{get_x(ratio)} {top}v{length}" stroke="{colour}"/>'


def get_language(result: Result) -> str:
    """Return the language that a case was measured from."""
    if result["case"].startswith("Python"):
        return "Python"
    return "Node" if result["case"].startswith(NODE_PREFIXES) else "Rust"


def main() -> None:
    """Print one line of dots for each row, language and target."""
    lines: dict[tuple[str, str, float], list[tuple[str, float]]] = {}
    for result in read_results():
        peer, ratio, target = result["peer"], compute_ratio(result), result["target"]
        if peer and ratio and target:
            lines.setdefault((result["row"], get_language(result), target), []).append(
                (peer, ratio)
            )
    bottom = TOP + STEP * len(lines)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom}"', end=" ")
    print('font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>')
    print(
        render_text(
            8,
            18,
            "Times better than the peer. A dot is a case, green if it meets the black target.",
        )
    )
    for tick in TICKS:
        print(
            render_vertical_line(tick, TOP - 12, bottom - TOP + 8, "#888" if tick == 1 else "#ddd")
        )
        print(render_text(get_x(tick), TOP - 18, f"{tick}x", "middle"))
    for index, ((row, name, target), cases) in enumerate(lines.items()):
        y = TOP + STEP * index
        peers = sorted({re.split(r" \d", peer)[0] for peer, _ in cases})
        print(render_text(8, y + 4, f"{row}, {name}"), render_text(130, y + 4, ", ".join(peers)))
        print(render_vertical_line(target, y - 8, 16, "#000"))
        for _, ratio in cases:
            colour = MET if ratio >= target else MISSED
            print(f'<circle cx="{get_x(ratio)}" cy="{y}" r="4" fill="{colour}" opacity=".7"/>')
    print("</svg>")


if __name__ == "__main__":
    main()
