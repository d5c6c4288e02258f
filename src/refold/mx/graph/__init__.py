"""The graph behind a Symbol: its nodes, its JSON, the inference of its types, and its lowering."""
