"""Changes to the environment that either complete or leave no trace.

A change is written to the ledger before it starts, so the next run can undo one that was killed.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch

from . import backup, distributions
from .ledger import BACKUP_KEY, Ledger, folder, new_backup


@contextmanager
def change(
    ledger: Ledger, name: str, version: str, replacing: Collection[str], prefixes: Collection[str]
) -> Iterator[None]:
    """Clear the way for the block to install a distribution. Undo it all if the block raises."""
    backup.require_movable(replacing)
    before, kept = distributions.installed(), new_backup()
    ours = name in before and ledger.added.get(name) == before[name].fingerprint
    ledger.pending = {
        "name": name,
        "version": version,
        "earlier": before[name].fingerprint if name in before else None,
        BACKUP_KEY: kept.name,
        "installing": False,
        "others": sorted(before.keys() - {*replacing}),
        "roots": [name, *replacing],
        "prefixes": list(prefixes),
    }
    ledger.save()
    try:
        backup.move_aside(replacing, kept)
        ledger.pending |= {"installing": True, "entries": sorted(entry.name for entry in backup.top_level())}
        ledger.save()
        yield
    except BaseException:
        roll_back(ledger)
        raise
    if name != "torch":  # --uninstall leaves torch: everything else in the environment stands on it
        present = distributions.installed()
        ledger.added |= {new: present[new].fingerprint for new in _newcomers(ledger)}
        if not ours:  # else what the user had is already in an earlier backup
            ledger.replaced.pop(name, None)
            ledger.replaced |= {name: kept.name} if replacing else {}
    ledger.pending = None
    ledger.save()


def expect(ledger: Ledger, requirements: Collection[str]) -> None:
    """Note further packages that the change in progress is about to install."""
    assert ledger.pending
    for key in ("roots", "prefixes"):
        ledger.pending[key] += map(distributions.name_of, requirements)
    ledger.save()


def roll_back(ledger: Ledger) -> None:
    pending = ledger.pending
    assert pending
    if pending["installing"]:
        backup.move_aside(_newcomers(ledger), new_backup())
        backup.move_leftovers(pending["entries"], pending["prefixes"], new_backup())
        pending["installing"] = False
        ledger.save()
    backup.restore(folder() / pending[BACKUP_KEY])
    ledger.pending = None
    ledger.save()


def repair(ledger: Ledger) -> str:
    """Settle the change that an earlier run was killed in, and say how."""
    pending = ledger.pending
    assert pending
    name = pending["name"]
    now = distributions.installed().get(name)
    if (
        now
        and now.record
        and now.fingerprint != pending["earlier"]
        and not (pending["installing"] and fnmatch(now.version.partition("+")[0], pending["version"]))
    ):
        ledger.pending = None
        ledger.save()
        return f"an earlier run was interrupted; {name} {now.version} was installed since, and stays"
    # The user may have installed more since, and a package of theirs may need one that came with ours.
    newcomers = _newcomers(ledger)
    theirs = distributions.installed().keys() - newcomers - {*pending["others"]}
    pending["others"] += sorted(_needed_by(theirs, newcomers - {name}))
    roll_back(ledger)
    return f"an earlier run was interrupted; its change to {name} is undone"


def removable(ledger: Ledger) -> set[str]:
    """What was added, is still the same build, and is not needed by a package of the user's."""
    present = distributions.installed()
    ours = {name for name, mark in ledger.added.items() if name in present and present[name].fingerprint == mark}
    return ours - _needed_by(present.keys() - ours, ours - ledger.replaced.keys())


def remove(ledger: Ledger, name: str) -> None:
    """Take out one distribution, and bring back what it replaced."""
    ledger.added.pop(name)
    ledger.pending = {
        "name": name,
        "version": distributions.installed()[name].version.partition("+")[0],
        "earlier": None,
        BACKUP_KEY: ledger.replaced.pop(name, None) or new_backup().name,
        "installing": True,
        "others": sorted(distributions.installed().keys() - {name}),
        "roots": [name],
        "prefixes": [],
        "entries": [],
    }
    ledger.save()
    roll_back(ledger)


def _newcomers(ledger: Ledger) -> set[str]:
    assert ledger.pending
    others = ledger.pending["others"]
    new = {name: found for name, found in distributions.installed().items() if name not in others}
    return distributions.with_dependencies(ledger.pending["roots"], new)


def _needed_by(users: Collection[str], candidates: Collection[str]) -> set[str]:
    present = distributions.installed()
    wanted = [distributions.name_of(line) for user in users for line in present[user].requirements()]
    return distributions.with_dependencies(wanted, {name: present[name] for name in candidates}, extras=False)
