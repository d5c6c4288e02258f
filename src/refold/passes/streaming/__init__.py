"""Graph-level tiling: turns parts of a graph into loops over slices of an axis.

A value that is made and used inside such a loop never exists at its full size. To read in order:

1. `axes.py` says how a slicing passes through one node.
2. `regions.py` spreads a slicing through the graph, to find regions whose slices do not interact.
3. `partition.py` cuts those into loop regions, wherever a value is needed unsliced.
4. `tilings.py` offers the compiler a few partitions, each at several sizes of slices.
5. `loops.py` is the pass, which rewrites the graph for one such tiling.
6. `body.py` makes a step of a loop's body, which is then compiled as any other step is.

Slices along a picture do interact, through windows. `strips` takes those from step 1 to step 6.
"""
