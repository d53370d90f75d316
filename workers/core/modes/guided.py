"""Generation under a grammar. What is allowed follows from the output alone, so it recovers too."""

from workers.core.modes.generation import GenerationGroup
from workers.core.modes.request_group import RequestContext
from workers.protocol.requests import Request


class GuidedGenerationGroup(GenerationGroup):
    """Gives each choice a guide, whose masks the model runner applies."""

    def __init__(self, request: Request, context: RequestContext) -> None:
        super().__init__(request, context)
        assert context.new_guides
        guides = context.new_guides(request, list(self._choices.values()))
        self._guides = dict(zip(self._choices, guides, strict=True))
        for sequence, guide in zip(self._choices.values(), guides, strict=True):
            assert sequence.sampling
            sequence.sampling.guide = guide
        self._is_rejected = False

    def stop(self, choice: int) -> None:
        if guide := self._guides.pop(choice, None):
            guide.close()
        super().stop(choice)

    def on_grammar_error(self, error: str) -> None:
        """The request samples nothing more, and its ingress aborts it."""
        if not self._is_rejected:
            self._is_rejected = True
            self._context.reject(f"the grammar cannot be followed: {error}")
