"""The error for a step that does not fit its budget, which says where the memory goes."""

from refold.compiler.tasks import TaskGraph
from refold.errors import BudgetError
from refold.memory import DoesNotFit
from refold.support.text import format_bytes

MOST_NAMED = 3  # tensors


def refusal(budget: int, smallest: int, tasks: TaskGraph, floor: DoesNotFit) -> BudgetError:
    """`smallest` is a budget that would be accepted, and `floor` is the planner's own refusal."""
    message = (
        f"the step does not fit in {format_bytes(budget)}; the smallest budget found is "
        f"{smallest} bytes ({format_bytes(smallest)}). {tasks.outside.description} take "
        f"{format_bytes(tasks.outside_bytes)} of that"
    )
    if smallest > tasks.outside_bytes:
        message += f". The rest is set by {_largest_need(tasks, floor)}"
    return BudgetError(message, smallest)


def _largest_need(tasks: TaskGraph, floor: DoesNotFit) -> str:
    """Names the kernel that runs at the floor, and the largest tensors that are alive then."""
    alive = [tasks.values[buffer] for buffer in floor.buffers[:MOST_NAMED]]
    needs = [(x.type.nbytes, f"{x.type} from {x.origin.name!r}") for x in alive]
    needs.append((tasks.problem.tasks[floor.task].scratch, "its own working memory"))
    largest = sorted(needs, reverse=True)[:MOST_NAMED]
    held = ", ".join(f"{what} ({format_bytes(size)})" for size, what in largest if size)
    origin = tasks.work[floor.task].origin
    return f"the {origin.stage.name.lower()} pass of {origin.name!r}, with {held}"
