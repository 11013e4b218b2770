"""The one memory of which calls stay on stock. Such a call needs no look at its mask, no chain and no check."""

from collections.abc import Hashable, Sequence

from ..context import Context
from .tally import Label

_MOST_LINKS = 4096


class Settled:
    """By signature, the label under which the report counts such a call."""

    def __init__(self) -> None:
        self._for_good: dict[Hashable, Label] = {}
        self._links: dict[Hashable, Sequence[Hashable]] = {}

    def recall(self, signature: Hashable, context: Context | None = None) -> Label | None:
        if (label := self._for_good.get(signature)) or context is None or context.step is None:
            return label
        first, label = self._in_run(context).get(signature, (context.step, None))
        return None if first == context.step else label

    def keep(self, signature: Hashable, label: Label) -> None:
        """For calls that go to stock whatever their mask holds."""
        self._for_good[signature] = label

    def record(self, signature: Hashable, context: Context, label: Label | None) -> None:
        """For masked calls, with a label if stock won. If it wins for a whole step, it has the rest of the run."""
        known = self._in_run(context)
        if label is None or signature not in known:
            known[signature] = context.step, label

    def _in_run(self, context: Context) -> dict[Hashable, tuple[int | None, Label | None]]:
        """Nothing about masks outlives the run, so its routes depend on its own prompts alone."""
        return context.run.state(dict, self)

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
