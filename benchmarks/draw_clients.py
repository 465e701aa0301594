"""`draw_clients.py pipeline.json PICTURE`: the rate of 16 KiB requests against the clients."""

import re
import sys
from collections import defaultdict

from matplotlib.figure import Figure

import hsastream as hs


def main(saved: str, picture: str) -> None:
    report = hs.bench.Report.load(saved)
    series: defaultdict[str, dict[int, hs.bench.Result]] = defaultdict(dict)
    for row in report:
        found = re.search(r"16 KiB, with (\d+) client", row.params["race"])
        if found and row.samples and row.params["loop"] == "trio":
            series[row.name][int(found[1])] = row
    figure = Figure((9, 4), layout="constrained")
    figure.suptitle(f"Upload 16 KiB, launch eight kernels, download: {report.device['name']}")
    panels = figure.subplots(1, 2)
    for name, rows in series.items():
        panel, ours = panels[int("graph" in name)], name.startswith("hsastream")
        rates = [1 / row.median for row in rows.values()]
        (line,) = panel.plot(list(rows), rates, "o-" if ours else "s--", label=name)
        slow, fast = ([1 / row.percentile(rank) for row in rows.values()] for rank in (75, 25))
        panel.fill_between(list(rows), slow, fast, color=line.get_color(), alpha=0.15, linewidth=0)
        panel.set_xscale("log")
        panel.set_xticks(list(rows), map(str, rows))
    for panel, title in zip(panels, ("Launch by launch", "As a graph"), strict=True):
        panel.set(title=title, xlabel="clients", ylim=(0, None))
        panel.minorticks_off()
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small", loc="lower right")
    panels[0].set_ylabel("requests a second")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
