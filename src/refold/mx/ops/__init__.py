"""MXNet's operators, a module for each family. Importing a family declares it."""

from refold.mx.ops import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    indexing,
    layers,
    losses,
    normalization,
    pooling,
    reductions,
    shaping,
    slicing,
)
