"""A list of cells as an array over sites, heads, neurons and positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causal_edit.sites import Site


@dataclass(frozen=True)
class Grid:
    """`axes` has each axis's labels, and `places` each cell's index. Only "site" is an axis even with one label."""

    axes: dict[str, list[Any]]
    places: list[tuple[int, ...]]

    @classmethod
    def of(cls, sites: Sequence[Site], rows: Sequence[Mapping[str, Any]]) -> "Grid":
        columns: dict[str, list[Any]] = {"site": [replace(site, head=None) for site in sites]}
        columns |= {name: [row.get(name) for row in rows] for name in ("head", "neuron", "position")}
        axes = {name: list(dict.fromkeys(column)) for name, column in columns.items()}
        axes["head"].sort(key=lambda head: -1 if head is None else head)
        axes = {name: labels for name, labels in axes.items() if name == "site" or len(labels) > 1}
        numbers = {name: {label: at for at, label in enumerate(labels)} for name, labels in axes.items()}
        return cls(axes, [tuple(numbers[name][columns[name][at]] for name in axes) for at in range(len(rows))])

    def filled(self, values: Sequence[Any]) -> np.ndarray:
        """NaN where there is no cell, or its value is None."""
        array = np.full([len(labels) for labels in self.axes.values()], np.nan)
        for place, value in zip(self.places, values, strict=True):
            array[place] = np.nan if value is None else value
        return array
