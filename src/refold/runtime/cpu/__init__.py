"""Runs plans on the CPU, as generated vector code on a pool of threads."""
