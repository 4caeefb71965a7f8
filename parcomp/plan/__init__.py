"""What the user asks for: the plan, its files, and the rules that settle `auto`. Never imports torch."""

from parcomp.plan.budgets import size_in_bytes
from parcomp.plan.cluster import Cluster, cluster_of
from parcomp.plan.fields import Plan
from parcomp.plan.resolution import resolve

__all__ = ["Cluster", "Plan", "cluster_of", "resolve", "size_in_bytes"]
