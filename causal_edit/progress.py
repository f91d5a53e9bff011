"""Progress bars on standard error, for the loops that run inside `showing_progress`."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")
_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)
_LOG_EVERY_SECONDS = 15


@contextmanager
def showing_progress(enabled: bool = True) -> Iterator[None]:
    if not enabled or _bars.get() is not None:
        yield
        return
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    live = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not live, redirect_stdout=False) as bars:
        token = _bars.set(bars)
        try:
            yield
        finally:
            _bars.reset(token)


def track(items: Collection[T], description: str) -> Iterator[T]:
    """Yield `items` under a bar with the time left. Where output is a log, write a line now and then instead."""
    bars = _bars.get()
    if bars is None:
        yield from items
        return
    bar = bars.add_task(description, total=len(items))
    outermost = len(bars.tasks) == 1
    started = logged = time.monotonic()
    try:
        for done, item in enumerate(items, start=1):
            yield item
            bars.advance(bar)
            now = time.monotonic()
            finished = outermost and done == len(items)
            if finished or (bars.disable and now - logged > _LOG_EVERY_SECONDS):
                logged, spent = now, now - started
                timing = f"done in {spent:.0f} s" if finished else f"{spent / done * (len(items) - done):.0f} s left"
                bars.console.print(f"{description}: {done}/{len(items)}, {timing}", markup=False, highlight=False)
    finally:
        bars.remove_task(bar)
