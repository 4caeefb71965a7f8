"""A report, as plain data. Times are predicted seconds, and sizes are one rank's bytes."""

from dataclasses import asdict, dataclass
from typing import Any

from parcomp.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `parcomp.explain` predicts of one training step."""

    plan: Plan  # resolved
    parameters: int
    fits: bool
    peak_bytes: int
    step_s: float
    tokens_per_s_per_gpu: float
    exposed_comm_s: float
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self) | {"plan": self.plan.to_dict(), "notes": list(self.notes)}
