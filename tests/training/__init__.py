"""End-to-end tests of `parcomp.compile` on CPU ranks, against the unmodified model."""
