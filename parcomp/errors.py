"""The errors that parcomp raises. Each names what is at fault, the cause, and what would work."""


class ParcompError(Exception):
    """Base of every error that parcomp raises on purpose."""


class PlanError(ParcompError):
    """A plan is malformed, or cannot hold for this model, world or call."""


class TraceError(ParcompError):
    """A model cannot be captured as a graph that computes what it computes."""


class CheckpointError(ParcompError):
    """A checkpoint cannot be written or read."""
