"""Whether a device has the memory for a plan, and which budget to take if it has not."""

from refold.errors import Error
from refold.plan import Plan
from refold.runtime.device import Device
from refold.support.text import format_bytes

PROCESS_BYTES = 100 * 2**20  # for what a process holds beside its plan: graphs and machine code
TAKEN_SHARE = 0.9  # of what is free, so that other processes may grow a little
BUDGET_BITS = 4  # significant ones, so that the next run finds the same budget in the cache


def budget_within(usable: float) -> int:
    """Returns a round budget that leaves a margin of the `usable` bytes."""
    most = max(int(TAKEN_SHARE * usable - min(PROCESS_BYTES, usable / 4)), 1)
    dropped = max(most.bit_length() - BUDGET_BITS, 0)
    return most >> dropped << dropped


def shortfall(plan: Plan, device: Device, usable: float) -> str:
    return (
        f"the step needs {format_bytes(plan.peak_bytes)}, but {device.name} has only "
        f"{format_bytes(max(int(usable), 0))} to give"
    )


def require_memory(plan: Plan, device: Device) -> None:
    """Refuses at once, since a system may grant the memory and then kill the process using it."""
    if plan.peak_bytes > (usable := device.usable_bytes()):
        raise Error(
            f"{shortfall(plan, device, usable)}; set a budget, such as "
            f'refold.options(memory="{budget_within(usable) >> 20}MiB")'
        )
