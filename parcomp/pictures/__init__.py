"""Draws a compiled and priced call: as one HTML page, as DOT, or as a Perfetto trace."""

from parcomp.pictures.files import dump, format_of, write
from parcomp.pictures.stages import Stages

__all__ = ["Stages", "dump", "format_of", "write"]
