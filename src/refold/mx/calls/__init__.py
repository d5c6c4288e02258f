"""Calling an operator, which works alike for `mx.sym` and `mx.nd`."""
