"""The immutable, typed graph, and its primitives by family."""
