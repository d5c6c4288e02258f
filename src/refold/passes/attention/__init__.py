"""Finds attention in a graph, and gives it to each device in the form that it can run."""
