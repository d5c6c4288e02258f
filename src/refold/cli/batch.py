"""The largest batch that fits a budget, found with few plans, as each can take seconds."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from refold.cli.model import Job
from refold.cli.terminal import Advance
from refold.errors import BudgetError, Error
from refold.settings import options
from refold.support.text import format_bytes

LARGEST = 2**30
ESTIMATES = 5


def with_largest_batch(job: Job, budget: int, advance: Advance) -> tuple[int, Job]:
    """Returns the largest batch that fits the budget, and the job with that batch.

    The batch is the first axis of the first input, and of every other that has its size.
    """
    if not job.shapes:
        raise Error("--max-batch needs --shape, whose first size it varies")
    given = next(iter(job.shapes.values()))[0]

    def resized(batch: int) -> Job:
        scaled = {n: (batch, *s[1:]) for n, s in job.shapes.items() if s[0] == given}
        return replace(job, shapes={**job.shapes, **scaled})

    @cache
    def needs(batch: int, within: int) -> int:
        """The peak within a budget or, if there is none, the least budget."""
        advance(f"Trying a batch of {batch}", None)
        try:
            with options(memory=within):
                return resized(batch).plan().peak_bytes
        except BudgetError as error:
            return error.smallest_bytes
        except Error as error:
            raise Error(f"with a batch of {batch}: {error}") from None

    guess = _estimate(lambda batch: needs(batch, 1), budget)
    batch = largest(lambda batch: needs(batch, budget) <= budget, guess)
    if not batch:
        least = needs(1, budget)
        raise Error(
            f"not even a batch of 1 fits in {format_bytes(budget)}; "
            f"it needs {least} bytes ({format_bytes(least)})"
        )
    return batch, resized(batch)


def _estimate(least: Callable[[int], int], budget: int) -> int:
    """Guesses the batch by secants, since the least budget grows almost in proportion to it."""
    earlier, later = 1, 16
    for _ in range(ESTIMATES):
        if earlier == later:
            break
        slope = (least(later) - least(earlier)) / (later - earlier)
        if slope <= 0:
            break
        guess = later + int((budget - least(later)) // slope)
        earlier, later = later, min(max(guess, 1), LARGEST)
    return later


def largest(fits: Callable[[int], bool], guess: int) -> int:
    """A number that fits while the next does not, or 0. Strides from the guess, then halves."""
    low, high, stride = 0, LARGEST + 1, 1
    while high - low > 1:
        if fits(guess):
            low, guess = guess, guess + stride
        else:
            high, guess = guess, guess - stride
        stride *= 2
        if not low < guess < high:
            guess = (low + high) // 2
    return low
