"""What the values of `memory` mean, in the words and figures that every front end shares."""

from collections.abc import Iterable

from refold.errors import BudgetError
from refold.memory import Problem
from refold.text import format_bytes

AUTO_EXTRA_TIME = 0.03


def spare_seconds(mode: str, problem: Problem, fastest: float) -> float:
    """What "auto" or "sublinear" may spend on top of a step that takes `fastest`."""
    if mode == "auto":
        return AUTO_EXTRA_TIME * fastest
    return sum(task.cost for task in problem.tasks if task.stage == 0)


def budget_error(
    budget: int, smallest: int, fixed: str, fixed_bytes: int, rest: str
) -> BudgetError:
    """`fixed` names what no plan can shrink, and `rest` says where the other bytes go."""
    message = (
        f"the step does not fit in {format_bytes(budget)}; the smallest budget found is "
        f"{smallest} bytes ({format_bytes(smallest)}). {fixed} take {format_bytes(fixed_bytes)} "
        f"of that"
    )
    return BudgetError(f"{message}. {rest}" if rest else message, smallest)


def blame(stage: str, node: str, scratch: int, alive: Iterable[tuple[int, str, str]]) -> str:
    """The kernel that sets the floor. Each tensor `alive` is a size, a type and a node's name."""
    needs = [(size, f"{type} from {name!r}") for size, type, name in alive]
    needs.append((scratch, "its own working memory"))
    held = ", ".join(
        f"{what} ({format_bytes(size)})" for size, what in sorted(needs)[::-1][:3] if size
    )
    return f"The rest is set by the {stage} pass of {node!r}, with {held}"
