"""Kernels for a CPU: register tiles and vector loops, written as LLVM IR."""
