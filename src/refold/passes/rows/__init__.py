"""Leaves out the rows that nothing depends on, such as padding. To read in order:

1. `masks.py` is the algebra of masks: which elements of a value, as a formula over small arrays.
2. `arrays.py` turns the graph's conditions into masks, and masks into arrays of the graph.
3. `support.py` follows the gradients forwards, to find where each can differ from zero.
4. `demand.py` follows the graph backwards, to find where each value is needed.
5. `skip.py` is the pass, which gives those masks to contractions and attention.
6. `dead.py` tells fusion which rows of the values after those are dead too.
"""
