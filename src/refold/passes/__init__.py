"""Passes: each takes a graph and returns another."""
