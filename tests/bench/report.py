"""Takes turns between contenders, and prints tables. Run as a program, it prints the targets of a whole run."""

import json
import os
import statistics
import sys
from pathlib import Path


def medians(rounds, *contenders):
    """Each contender returns a figure, or a list of them."""
    figures = [[] for _ in contenders]
    for _ in range(rounds):
        for own, contender in zip(figures, contenders, strict=True):
            result = contender()
            own += result if isinstance(result, list) else [result]
    return [statistics.median(own) for own in figures]


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def fastest(seconds_of, configuration, changes):
    """Tries each change of a peer's configuration once, and keeps those that make it faster."""
    least = seconds_of(configuration)
    print(f"  {configuration}: {number(least)} s", file=sys.stderr, flush=True)
    for change in changes:
        seconds = seconds_of(configuration | change)
        print(f"  {configuration | change}: {number(seconds)} s", file=sys.stderr, flush=True)
        if seconds < least:
            least, configuration = seconds, configuration | change
    return configuration


def note(*cells):
    print("; ".join(cells), file=sys.stderr, flush=True)
    with open(os.environ["TL_BENCH_SCORES"], "a") as scores:
        print(json.dumps(cells), file=scores)


def score(work, ours, peer, least=None, most=None, is_time=False):
    """Notes a figure beside its peer's, and the ratio that it should reach. A time's ratio is the peer's over ours."""
    ratio = peer / ours if is_time else ours / peer
    is_met = (least is None or ratio >= least) and (most is None or ratio <= most)
    target = f"≥ {least}" if least else f"≤ {most}" if most else ""
    note(work, number(ours), number(peer), number(ratio), target + ("" if is_met else ", missed"))


if __name__ == "__main__" and (lines := Path(os.environ["TL_BENCH_SCORES"]).read_text().splitlines()):
    table("Work", "tlcoord", "Peer", "Ratio", "Target")
    for line in lines:
        row(*json.loads(line))
