"""Reads settings as people type them into a terminal or a text box. Standard library only."""

import re


def layer_patterns(text: str) -> list[str]:
    """Names with commas or line breaks between them. A name may hold spaces, and may be quoted."""
    return [name for word in re.split(r"[,;\n]", text) if (name := word.strip().strip("'\""))]


def can_hold_a_token(start: int | None, stop: int | None) -> bool:
    return stop is None or (stop != 0 and ((start or 0) < stop or stop < 0 <= (start or 0)))


def token_ranges(text: str) -> list[tuple[int | None, int | None]]:
    """Ranges such as "0:1560, -256:"."""
    ranges = []
    for word in layer_patterns(text):
        if not (found := re.fullmatch(r"(-?\d{1,12})?\s*:\s*(-?\d{1,12})?", word)):
            raise ValueError(f"{word[:60]!r} is not a range of tokens. Write start:stop, like -256: or 0:1560.")
        start, stop = (None if end is None else int(end) for end in found.groups())
        if not can_hold_a_token(start, stop):
            raise ValueError(f"{word!r} holds no token. Write start:stop with the start first, like -256: or 0:1560.")
        ranges.append((start, stop))
    return ranges
