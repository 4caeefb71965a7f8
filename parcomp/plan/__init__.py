"""What the user asks for: the plan, its files, and the rules that settle `auto`. Never imports torch."""

from parcomp.plan.fields import Plan
from parcomp.plan.resolution import resolve

__all__ = ["Plan", "resolve"]
