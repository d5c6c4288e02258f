"""`load_pretrained`: models of transformers whose weights stay in their files."""
