"""Masks that miss their step, whatever the machine's speed."""

from itertools import count

from workers.runner.grammars.guides import Grammars


def make_masks_late(monkeypatch):
    """One wait for a mask in five ends at once. Returns a list that gets each late one."""
    wait_for, waits, late = Grammars.wait_for, count(1), []

    def wait_or_not(grammars, call, pending):
        if pending.has_come or next(waits) % 5:
            wait_for(grammars, call, pending)
        else:
            late.append(pending)

    monkeypatch.setattr(Grammars, "wait_for", wait_or_not)
    return late
