"""For each primitive: which of its attributes are sizes, how its axes relate, and how to pad it.

A primitive that has no rule keeps all its sizes, so each set of them has a plan of its own.
"""

from refold.extents.rules import indexing, layers, loops, views, windows  # noqa: F401 (they fill the table)
