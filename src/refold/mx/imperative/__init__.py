"""Running operators and whole symbols at once, and the tape that differentiates them."""
