"""Caches which call shapes use the model's own attention. Such a call needs no look at its mask, chain or check."""

from collections.abc import Hashable, Sequence

from .tally import Label

_MOST_LINKS = 4096


class Settled:
    """By signature, the label under which the report counts such a call."""

    def __init__(self) -> None:
        self._for_good: dict[Hashable, Label] = {}
        self._links: dict[Hashable, Sequence[Hashable]] = {}

    def recall(self, signature: Hashable) -> Label | None:
        return self._for_good.get(signature)

    def keep(self, signature: Hashable, label: Label) -> None:
        """For calls that go to stock whatever their mask holds."""
        self._for_good[signature] = label

    def link(self, key: Hashable, signatures: Sequence[Hashable]) -> None:
        """Notes the calls to which a host's own description of its arguments leads."""
        if len(self._links) >= _MOST_LINKS:
            self._links.clear()
        self._links[key] = signatures

    def linked(self, key: Hashable) -> list[Label] | None:
        """The labels of those calls, if all are settled for good."""
        labels = [label for signature in self._links.get(key, ()) if (label := self._for_good.get(signature))]
        return labels if labels and len(labels) == len(self._links.get(key, ())) else None

    def clear(self) -> None:
        self._for_good.clear()
        self._links.clear()
