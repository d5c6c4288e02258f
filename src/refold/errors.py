"""The errors that users can catch."""


class Error(Exception):
    """Base of every error that Refold raises."""


class BudgetError(Error):
    """No plan fits the memory budget. `smallest_bytes` is a budget that will be accepted."""

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message)
        self.smallest_bytes = smallest_bytes

    def __reduce__(self) -> tuple[type["BudgetError"], tuple[str, int]]:
        return type(self), (str(self), self.smallest_bytes)
