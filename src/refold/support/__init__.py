"""Small tools that know nothing of graphs, for any layer to use."""
