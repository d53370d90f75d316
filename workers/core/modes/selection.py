"""Which mode answers which kind of request."""

from workers.core.modes.beams import BeamSearch
from workers.core.modes.echo import Echo
from workers.core.modes.generation import Generation
from workers.core.modes.guided import GuidedGeneration
from workers.core.modes.request_group import RequestContext, RequestGroup
from workers.core.modes.scoring import Scoring
from workers.protocol.requests import BeamRequest, EchoRequest, Request, ScoreRequest


def group_for(request: Request, context: RequestContext) -> RequestGroup:
    match request:
        case BeamRequest():
            return BeamSearch(request, context)
        case EchoRequest():
            return Echo(request, context)
        case ScoreRequest():
            return Scoring(request, context)
        case _ if request.grammar:
            return GuidedGeneration(request, context)
        case _:
            return Generation(request, context)
