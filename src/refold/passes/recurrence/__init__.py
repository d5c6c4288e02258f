"""Turns each scan, and its gradient, into loops that are fast and keep little.

1. `kept.py` chooses which values of each trip the forward loop keeps for the backward one.
2. `products.py` moves the products that need no carried value out of a loop, and packs the weights
   of the others.
3. `segments.py` is the pass. It cuts the trips into segments, with a checkpoint before each.

`unroll.py` first does away with the shortest scans.
"""
