"""Draws a file from `device.trace` as a picture, with a row for each stream."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLOURS = {"upload": "#56b4e9", "kernel": "#d55e00", "download": "#0072b2", "other copy": "#999999"}
_COPIES = {
    "copy host to device": "upload",
    "copy device to host": "download",
    "upload": "upload",
    "download": "download",
}


def kind(event: dict[str, Any]) -> str:
    return "kernel" if event["cat"] == "kernel" else _COPIES.get(event["name"], "other copy")


def draw(events: list[dict[str, Any]]) -> Figure:
    slices = [event for event in events if event["ph"] == "X"]
    if not slices:
        raise ValueError("it has no finished work")
    labels = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = sorted({event["tid"] for event in slices}, key=labels.__getitem__)
    origin, bars = min(event["ts"] for event in slices), defaultdict(list)
    for event in slices:
        span = (event["ts"] - origin) / 1e3, event["dur"] / 1e3
        bars[tracks.index(event["tid"]), kind(event)].append(span)
    figure = Figure(figsize=(9, 1.1 + 0.35 * len(tracks)), dpi=120, layout="constrained")
    axes = figure.subplots()
    for (row, name), spans in bars.items():
        axes.broken_barh(spans, (row - 0.38, 0.76), fc=COLOURS[name], ec="white", lw=0.3)
    axes.set_yticks(range(len(tracks)), [labels[track] for track in tracks])
    axes.set(xlabel="milliseconds", xmargin=0.005)
    axes.set_title(labels[0], loc="left", fontsize="medium")
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    drawn = {name for _, name in bars}
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items() if name in drawn]
    axes.legend(handles=keys, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.97), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf to write")
    options = parser.parse_args()
    try:
        draw(json.loads(options.trace.read_bytes())["traceEvents"]).savefig(options.picture)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot draw {options.trace} as a trace from device.trace: {error}")


if __name__ == "__main__":
    main()
