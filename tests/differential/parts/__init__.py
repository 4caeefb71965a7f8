"""The parts that random models are made of, by family. Each maps two [batch, length, WIDTH] values to one.

A part is `apply(m, x, y, s)`: `m` is its module, with the members that its entry names, and `s` is the call's
`Scope`. Results stay near unit size, so that a deep model is still well conditioned.
"""

# Importing a module enters its parts in the table.
from tests.differential.parts import (  # noqa: F401
    attention,
    dropout,
    experts,
    foreign,
    mixing,
    outputs,
    pointwise,
    weights,
    writes,
)
