"""Streaming along the rows of a picture, the planes of a volume or the samples of a signal.

A loop here is a *sweep* from the first row to the last. On each trip, every value gains one *strip*
of rows. A window needs rows below its own, so each layer lags behind the one before, and it needs
rows above, which the sweep keeps as a *history*. No row is computed twice in a sweep.

To read in order:

1. `margins.py` says which rows of its inputs a node reads.
2. `pictures.py` follows the rows through the graph, and reduces it to a few *maps*.
3. `sweeps.py` puts the maps into sweeps, which end where a sum over the picture is needed.
4. `holding.py` chooses which maps are held whole between sweeps, and which are swept again.
5. `lags.py` finds how far each map lags in one sweep, and the histories that this takes.
6. `tilings.py` joins those choices with a height of strips, for a given amount of memory.
7. `loops.py` is the pass, and `bodies.py` builds the graph of one trip.
"""
