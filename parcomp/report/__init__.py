"""`parcomp.explain`: what the planner chose and the cost model predicts, as plain data and as text."""
