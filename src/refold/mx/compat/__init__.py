"""MXNet's conventions that every part follows: its errors, type codes, scopes and import names."""
