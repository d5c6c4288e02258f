"""What to recompute, in which order, and at which offset. Knows only sizes, costs and edges."""
