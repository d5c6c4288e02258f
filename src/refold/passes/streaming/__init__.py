"""Graph-level tiling: turns parts of a graph into loops over slices of an axis."""
