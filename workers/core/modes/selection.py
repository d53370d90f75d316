"""Which mode answers which kind of request."""

from workers.core.modes.beams import BeamSearchGroup
from workers.core.modes.echo import EchoGroup
from workers.core.modes.generation import GenerationGroup
from workers.core.modes.guided import GuidedGenerationGroup
from workers.core.modes.request_group import RequestContext, RequestGroup
from workers.core.modes.scoring import ScoringGroup
from workers.protocol.requests import BeamRequest, EchoRequest, Request, ScoreRequest


def group_for(request: Request, context: RequestContext) -> RequestGroup:
    match request:
        case BeamRequest():
            return BeamSearchGroup(request, context)
        case EchoRequest():
            return EchoGroup(request, context)
        case ScoreRequest():
            return ScoringGroup(request, context)
        case _ if request.grammar:
            return GuidedGenerationGroup(request, context)
        case _:
            return GenerationGroup(request, context)
