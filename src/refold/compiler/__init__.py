"""From a step to its plan, and on to an executable. `driver.py` is the place to start."""

from refold.compiler.driver import compile_step, plan_step

__all__ = ["compile_step", "plan_step"]
