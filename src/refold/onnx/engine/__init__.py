"""Handing regions of a graph to an inference engine."""
