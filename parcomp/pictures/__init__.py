"""Draws a compiled and priced call: as one HTML page, as DOT, or as a Perfetto trace."""

from parcomp.pictures.files import check_path, dump, write
from parcomp.pictures.stages import Stages

__all__ = ["Stages", "check_path", "dump", "write"]
