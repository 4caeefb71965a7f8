"""The memory planner: what each step keeps, recomputes and offloads, for the least time inside a budget."""
