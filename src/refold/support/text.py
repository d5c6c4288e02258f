"""Sizes and names, for people to read."""


def some_names(names: tuple[str, ...]) -> str:
    """Lists the names of up to three nodes, with their count if there are more."""
    first = printable(", ".join(names[:3]))
    if len(names) > 3:
        return f"{len(names)} nodes ({first}, ...)"
    return first or "nothing"


def format_bytes(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.{2 if power > 20 else 1}f} {unit}"
    return f"{count} B"


def printable(text: str) -> str:
    """Spells out control codes, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
