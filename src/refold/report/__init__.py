"""Where the memory of a plan goes, as figures and as a page."""
