"""Masks that miss their step, whatever the machine's speed."""

import random

from workers.grammars.guides import Grammars


def make_masks_late(monkeypatch):
    """One step in four does not wait for its masks. Returns a list that gets each late one."""
    wait_for, rng, late = Grammars.wait_for, random.Random(0), []

    def wait_or_not(grammars, call, pending):
        if pending.has_come or rng.random() > 0.25:
            wait_for(grammars, call, pending)
        else:
            late.append(pending)

    monkeypatch.setattr(Grammars, "wait_for", wait_or_not)
    return late
