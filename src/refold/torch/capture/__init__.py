"""Runs a model once on tensors that hold no data, and keeps the graph of what it did."""
