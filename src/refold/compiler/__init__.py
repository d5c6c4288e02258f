"""From a step to a schedule: what runs, in which order, and where each value lies."""
