"""Decides which values are stored, and groups them into kernels."""
