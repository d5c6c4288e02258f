"""Training as graphs: differentiation, and the updates of optimizers."""
