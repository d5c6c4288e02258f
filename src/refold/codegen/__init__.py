"""Loop kernels, described apart from any device: loop nests that store scalar expressions."""
