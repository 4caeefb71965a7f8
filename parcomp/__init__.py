"""parcomp: a declarative parallelism compiler for unmodified PyTorch models."""
