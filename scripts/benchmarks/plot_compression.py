#!/usr/bin/env python3
"""Draws error against speed from xfer-bench's JSON for configs/compression.yaml.

Needs matplotlib.
"""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", nargs="+", metavar="TITLE=JSON")
    arguments = parser.parse_args()

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "xfer"}
    figure, (panels,) = pyplot.subplots(
        1, len(arguments.runs), sharey=True, squeeze=False, figsize=(10, 4.5), layout="constrained"
    )
    for panel, run in zip(panels, arguments.runs, strict=True):
        title, _, path = run.rpartition("=")
        plain, *compressed = [
            series
            for case in json.loads(Path(path).read_text())["cases"]
            for series in case["series"]
        ]
        for index, series in enumerate(compressed):
            how, result = series["compression"], series["rows"][0]["out_of_place"]
            gain = plain["rows"][0]["out_of_place"]["time_us"] / result["time_us"]
            errors = [100 * 10 ** (-result["snr_db"][data] / 20) for data in ("normal", "heavy")]
            name = how["format"] + (", rotated" if how["rotation"] != "none" else "")
            color = pyplot.colormaps["tab20"](2 * index % 19)
            panel.plot([gain, gain], errors, color=color, linewidth=0.8)
            panel.plot(gain, errors[0], "o", color=color, label=name)
            panel.plot(gain, errors[1], "x", color=color)
        panel.set(title=title, xlabel="speed, in multiples of xfer's fp32 all-reduce", yscale="log")
        panel.set_xlim(left=0)
        panel.yaxis.set_major_formatter("{x:g}%")
        panel.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("relative L2 error (dot: normal, cross: heavy-tailed)")
    panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
