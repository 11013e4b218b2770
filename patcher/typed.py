"""Reads settings as people type them into a terminal or a text box. Standard library only."""

import re

_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(\d+),(\d)(?![\d.]|,\d)")


def layer_patterns(text: str) -> list[str]:
    """Names with commas or line breaks between them. A name may hold spaces, and may be quoted."""
    return [name for word in re.split(r"[,;\n]", text) if (name := word.strip().strip("'\""))]


def budgets(text: str, in_percent: bool = True) -> list[float]:
    """Error budgets such as "5, 7.5, 10%", as shares. Without `in_percent`, a list such as "0.05, 0.1" holds shares."""
    # A comma is a decimal one after a lone 0, or before a last digit where only other signs part the list.
    text = re.sub(r"(?<![\d.])0,(?=\d)", "0.", text.strip())
    found, rest = _DECIMAL_COMMA.search(text), _DECIMAL_COMMA.sub("", text)
    if found and ("," in rest or not rest.strip("%")):
        raise ValueError(
            f"{found[0]} could be one error budget or two. Write {found[1]}.{found[2]} for one, "
            f"or {found[1]}, {found[2]} with a space for two."
        )
    text = _DECIMAL_COMMA.sub(r"\1.\2", text)
    try:
        numbers = [float(word) for word in re.findall(r"[^\s,;%]+", text)]
    except ValueError:
        numbers = [0.0]
    if not all(0 < number <= 100 for number in numbers):
        raise ValueError("The error budget is a percentage. Give a number above 0 and up to 100, such as 5 or 7.5.")
    in_percent = in_percent or "%" in text or any(number >= 1 for number in numbers)
    return [number / 100 if in_percent else number for number in numbers]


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
