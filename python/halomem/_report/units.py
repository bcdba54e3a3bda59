"""Figures and names, for people."""

from halomem import _native

_LARGEST_SIZE = 2**64 - 1


def size(count: float) -> str:
    return _native.format_size(min(int(count), _LARGEST_SIZE))


def flag(count: int) -> str:
    """A size that can be typed after `--budget`, rounded up."""
    mib = -(-count // 2**20)
    return f"{mib}MiB" if mib < 10240 else f"{-(-mib * 10 // 1024) / 10:g}GiB"


def seconds(time: float) -> str:
    for scale, unit in [(1, "s"), (1e-3, "ms")]:
        if time >= scale:
            return f"{time / scale:,.2f} {unit}"
    return f"{time * 1e6:.0f} µs" if time else "0"


def span(time: float, has_times: bool) -> str:
    return seconds(time) if has_times else f"{time:,.0f} events"


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey or which would reorder text."""
    return "".join(char if char.isprintable() else "\ufffd" for char in text)
