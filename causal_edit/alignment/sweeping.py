"""`sweep`: alignment search over layers and positions, with the most effort where it looks most promising."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from causal_edit.alignment.aligning import Alignment, judged
from causal_edit.alignment.das import Bases, Search, projections, ranks_for
from causal_edit.alignment.interchanges import Interchanges
from causal_edit.alignment.matching import Where
from causal_edit.alignment.task import Task
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.cache import DEFAULT_CACHE_MB
from causal_edit.engine.runner import Runner
from causal_edit.engine.sharing import SharedWork, model_identity, tokenizer_identity
from causal_edit.errors import CausalEditError, require_positive
from causal_edit.files import PathLike
from causal_edit.progress import showing_progress, stage
from causal_edit.sites import Site, as_site, find_stack

Cell = tuple[Site, Where]


@dataclass(frozen=True)
class Found:
    """One cell's bases after `steps`, with their validation figures."""

    cell: Cell
    bases: Bases
    steps: int
    iia: float
    iia_changed: float | None
    loss: float


def search_cells(
    data: Interchanges,
    cells: Sequence[Cell],
    ranks: Mapping[str, int],
    rounds: Sequence[tuple[int, int]],
    seed: int,
    shared: SharedWork,
) -> list[Found]:
    """In each round (cells kept, steps), the cells with the lowest validation loss train on. Best first."""
    found: dict[Cell, Found] = {}
    for site, _ in cells:
        data.runner.locate(site)
    groups = data.sampled_groups() + data.groups("validation")
    unread = list(dict.fromkeys(site for site, _ in shared.processes.share(cells)))

    def read_ahead(site: Site) -> None:
        """One pass serves as many of this process's next sites as the cache can hold."""
        room = data.sites_that_fit(groups, site)
        if site in unread and room:
            del unread[: unread.index(site)]
            # Where not all fit, leave room for what else is cached, or the first site would be gone before its turn.
            count = room if len(unread) <= room else max(1, room * 3 // 4)
            for group in groups:
                data.prepare(group, unread[:count])
            del unread[:count]

    def work(key: tuple[Cell, int, int]) -> tuple:
        (site, where), number, steps = key
        read_ahead(site)
        search = Search(data, site, where, seed + number)
        bases = search.train(found[site, where].bases if number else search.start(ranks), steps)
        outcome = data.evaluate("validation", site, where, projections(bases))
        changed = float(outcome.hits[outcome.changed].float().mean()) if outcome.changed.any() else None
        return bases, float(outcome.hits.float().mean()), changed, outcome.loss

    alive = list(cells)
    for number, (kept, steps) in enumerate(rounds):
        alive = alive[:kept]
        with stage(1 / (len(rounds) - number)):
            results = shared.map(work, [(cell, number, steps) for cell in alive], f"Searching {len(alive)} sites")
        for cell, (bases, *figures) in zip(alive, results, strict=True):
            found[cell] = Found(cell, bases, steps + (found[cell].steps if number else 0), *figures)
        alive.sort(key=lambda cell: found[cell].loss)
    return sorted(found.values(), key=lambda item: (-item.steps, item.loss))


@dataclass(frozen=True, eq=False)
class Sweep:
    """`rows` has one dict of validation figures for each site and position. `best` is measured on the test split."""

    rows: list[dict[str, Any]]
    best: Alignment

    def plot(self, path: PathLike | None = None) -> Any:
        """The heat map, as a matplotlib figure, also saved to `path` if one is given."""
        from causal_edit.alignment.heat_map import heat_map
        from causal_edit.drawing import save_figure

        figure = heat_map(self.rows)
        if path is not None:
            save_figure(figure, path)
        return figure

    def __str__(self) -> str:
        lines = [f"{row['site']:24}{row['position']:16}{row['iia']:.3f}{row['steps']:8}" for row in self.rows]
        return "\n".join([f"{'site':24}{'position':16}IIA     steps  (validation)", *lines, "", f"Best: {self.best}"])

    def _repr_html_(self) -> str:
        from causal_edit.drawing import as_data_url

        return f'<img alt="IIA by site and position" src="{as_data_url(self.plot())}">{self.best._repr_html_()}'


def _task_identity(task: Task) -> list:
    splits = [[(e.base, list(e.sources.items()), e.classes, e.label) for e in each] for each in task.splits.values()]
    return [task.answers, task.tolerance, task.supervision, tokenizer_identity(task.tokenizer), splits]


@unaffected_by_ambient_state
def sweep(
    model: nn.Module,
    task: Task,
    sites: Sequence[Site | int | str] | None = None,
    *,
    positions: Where | list[Where] = "all",
    rank: int | Mapping[str, int] = 1,
    steps: int = 40,
    prune: bool = True,
    batch_size: int = 32,
    seed: int = 0,
    cache_mb: float = DEFAULT_CACHE_MB,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> Sweep:
    """DAS at each of `sites` (by default every layer's output) and each of `positions`.

    Every cell gets a closed-form start. With `prune`, only the best third then trains, and the best two get all the
    `steps`, so the other cells' figures are lower bounds. Finished cells are kept in the folder `checkpoint`.
    """
    require_positive(batch_size=batch_size, **{"steps + 1": steps + 1})
    places = [as_site(site) for site in (range(len(find_stack(model).blocks)) if sites is None else sites)]
    wheres = positions if isinstance(positions, list) else [positions]
    cells = list(dict.fromkeys((site, where) for site in places for where in wheres))
    if not cells:
        raise CausalEditError("There is nothing to sweep. Give at least one site and one position.")
    rounds = [(len(cells), steps)]
    if prune and len(cells) > 2 and steps >= 4:
        rounds = [(len(cells), 0), (max(2, len(cells) // 3), steps // 4), (2, steps - steps // 4)]
    data = Interchanges(Runner(model, cache_mb), task, batch_size)
    shared = SharedWork(
        checkpoint, lambda: (model_identity(model), _task_identity(task), rank, rounds, batch_size, seed)
    )
    with showing_progress(progress):
        found = search_cells(data, cells, ranks_for(task, rank), rounds, seed, shared)
        best = judged(Search(data, *found[0].cell, seed), found[0].bases)
    return Sweep(tidy_rows(sorted(found, key=lambda item: cells.index(item.cell))), best)


def tidy_rows(found: Sequence[Found]) -> list[dict[str, Any]]:
    return [
        {
            "site": str(item.cell[0]),
            "layer": item.cell[0].layer,
            "position": str(item.cell[1]),
            "steps": item.steps,
            "iia": item.iia,
            "iia_changed": item.iia_changed,
            "loss": item.loss,
        }
        for item in found
    ]
