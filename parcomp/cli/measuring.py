"""What the commands that measure share: the choice of a device, and a progress bar that costs no time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class Device(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


DeviceOption = Annotated[Device, typer.Option(help="What to measure. A CPU says nothing of any GPU.")]


@contextmanager
def stages(title: str, count: int, is_shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function to call as each stage starts. No thread redraws the bar while something is timed."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, disable=not is_shown) as bar:
        task, started = bar.add_task("", total=count), 0

        def start(stage: str) -> None:
            nonlocal started
            bar.update(task, description=stage, completed=started, refresh=True)
            started += 1

        yield start
        bar.update(task, description="", completed=started)
