"""Layers, as functions from values to values. Each gets its gradient from the primitives that it
is made of. A front end translates its own names and conventions into calls of these."""
