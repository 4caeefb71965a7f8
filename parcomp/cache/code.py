"""Keeps each generated module as a file, which debuggers and profilers can open."""

from parcomp.cache.folder import Folder


def filed(source: str) -> str | None:
    """The file's path, or None where there can be none."""
    folder = Folder.chosen()
    path = folder and folder.show(source)
    return str(path) if path else None
