"""A grammar that allows every token. Its masks may be slow or late, and it may fail midway."""

from workers.protocol.capacity import TARGET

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

    def on_launch(self, draw):
        seen = self._worker.world.seen
        assert self in self._worker.guides and not self.error
        seen["guided draw"] += 1
        if not self.is_quick:
            is_prepared = self._prepared == draw.position and not draw.drafts
            assert is_prepared, "a step would wait for a slow grammar"
        elif self._rng.random() < self._lateness:
            draw.is_void = True
            seen["late mask with drafts" if draw.drafts else "late mask"] += 1
        self.is_quick = not draw.is_void and self._rng.random() >= self._lateness

    def _arrive(self, length):
        self._prepared = length
        if self._may_fail and self._rng.random() < 0.3:
            self.is_quick, self.error = False, TOO_COMPLEX


def request_masks(step):
    """As the runner does while it launches the step."""
    for chunk in step.get(TARGET, []):
        if guide := getattr(chunk.reading, "guide", None):
            guide.on_launch(chunk.reading)
