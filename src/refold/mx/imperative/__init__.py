"""Running operators and symbols eagerly, and the tape that differentiates them."""
