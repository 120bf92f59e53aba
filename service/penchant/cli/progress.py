"""What the commands that work on a store tell their user."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from penchant.stores import Store

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar(transient: bool = False) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(
        *columns,
        console=stderr,
        refresh_per_second=4,
        redirect_stdout=False,
        transient=transient,
        disable=transient and not stderr.is_terminal,
    )


def place_of(store: Store) -> str:
    namespace = store.options.namespace
    return store.description + ("" if namespace == "default" else f", namespace {namespace}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
