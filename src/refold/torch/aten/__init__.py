"""From ATen's operators to `ops`. What has no entry is decomposed, or else left to PyTorch."""

from refold.torch.aten import (  # noqa: F401 (each fills the table)
    arithmetic,
    checks,
    complex,
    creation,
    embeddings,
    indexing,
    layers,
    quantised,
    recurrent,
    reductions,
    sampling,
    shapes,
)
