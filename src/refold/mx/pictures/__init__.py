"""Pictures as NumPy arrays of height x width x channels, for `mx.image` and `mx.io`."""
