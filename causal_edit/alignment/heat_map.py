"""A sweep's picture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from causal_edit.drawing import as_label


def heat_map(rows: Sequence[Mapping[str, Any]]) -> Figure:
    sites, positions = (list(dict.fromkeys(row[key] for row in rows)) for key in ("site", "position"))
    figure = Figure(figsize=(4 + 0.9 * len(positions), 1.6 + 0.3 * len(sites)), layout="constrained")
    axes, values = figure.subplots(), np.full((len(sites), len(positions)), np.nan)
    most_steps = max(row["steps"] for row in rows)
    for row in rows:
        y, x = sites.index(row["site"]), positions.index(row["position"])
        values[y, x] = row["iia"]
        trained = row["steps"] == most_steps
        look: dict[str, Any] = {
            "color": "white" if row["iia"] > 0.6 else "black",
            "style": "normal" if trained else "italic",
        }
        axes.text(x, y, f"{row['iia']:.2f}" + ("" if trained else "+"), ha="center", va="center", fontsize=9, **look)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    axes.set_xticks(range(len(positions)), [as_label(position, 14) for position in positions])
    axes.set_yticks(range(len(sites)), [as_label(site) for site in sites])
    pruned = any(row["steps"] < most_steps for row in rows)
    axes.set_xlabel("position" + ("\n+ stopped early, so may go higher" if pruned else ""))
    figure.colorbar(image, label="IIA on validation data")
    return figure
