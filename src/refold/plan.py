"""What a step will do and how much memory it takes, known before it runs."""

from dataclasses import dataclass

from refold.report.contents import PlanContents
from refold.report.page import notebook_frame


@dataclass(frozen=True, repr=False)
class Plan(PlanContents):
    """The memory and the kernels of one step. Print it for a summary."""

    def _repr_html_(self) -> str:
        return notebook_frame(self)
