"""Caches which call shapes use the model's own attention. Such a call needs no look at its mask, chain or check."""

from collections.abc import Hashable, Sequence

from .counts import RowLabel

_MOST_REMEMBERED = 4096


class BaselineCache:
    """By signature, the label under which the report counts such a call."""

    def __init__(self) -> None:
        self._labels: dict[Hashable, RowLabel] = {}
        self._calls_by_key: dict[Hashable, Sequence[Hashable]] = {}

    def recall(self, signature: Hashable) -> RowLabel | None:
        return self._labels.get(signature)

    def keep(self, signature: Hashable, label: RowLabel) -> None:
        """For calls that go to stock whatever their mask holds."""
        self._labels[signature] = label

    def remember_calls(self, key: Hashable, signatures: Sequence[Hashable]) -> None:
        """Notes the calls to which a host's own description of its arguments leads."""
        if len(self._calls_by_key) >= _MOST_REMEMBERED:
            self._calls_by_key.clear()
        self._calls_by_key[key] = signatures

    def labels_of(self, key: Hashable) -> list[RowLabel] | None:
        """The labels of those calls, if all of them stay on stock."""
        labels = [label for signature in self._calls_by_key.get(key, ()) if (label := self._labels.get(signature))]
        return labels if labels and len(labels) == len(self._calls_by_key.get(key, ())) else None

    def clear(self) -> None:
        self._labels.clear()
        self._calls_by_key.clear()
