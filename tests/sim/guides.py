"""A grammar that allows every token. Its masks may be slow or late, and it may fail midway."""

TOO_COMPLEX = "too complex"  # a grammar that runs out of budget, sooner or later


class Guide:
    def __init__(self, worker, grammar, sequence):
        self._worker, self._rng, self._tokens = worker, worker.world.rng, sequence.tokens
        self._may_fail = grammar == TOO_COMPLEX
        self._lateness = self._rng.choice([0, 0.1, 0.5])
        self._asked = self._prepared = None  # lengths of the sequence
        self.is_quick, self.error = False, ""
        worker.guides.add(self)

    def prepare(self):
        if self._asked != (length := len(self._tokens)):
            self._asked = length
            self._worker.later(self._rng.random() ** 4, self._worker.post, self._arrive, length)
        return self._prepared == length and not self.error

    def close(self):
        self._worker.guides.remove(self)

    def is_late(self, position, has_drafts):
        """Whether the masks miss a step that is being launched."""
        seen, is_late = self._worker.world.seen, False
        assert self in self._worker.guides and not self.error
        seen["guided sample"] += 1
        if not self.is_quick:
            is_prepared = self._prepared == position and not has_drafts
            assert is_prepared, "a step would wait for a slow grammar"
        elif is_late := self._rng.random() < self._lateness:
            seen["late mask with drafts" if has_drafts else "late mask"] += 1
        self.is_quick = not is_late and self._rng.random() >= self._lateness
        return is_late

    def _arrive(self, length):
        self._prepared = length
        if self._may_fail and self._rng.random() < 0.3:
            self.is_quick, self.error = False, TOO_COMPLEX
