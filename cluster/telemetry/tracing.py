"""Timelines as OpenTelemetry spans, made once a request has ended."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cluster.telemetry.timeline import Timeline


class Tracer:
    """Exports finished timelines to an OTLP collector, with a child span for each stage."""

    def __init__(self, endpoint: str, model: str) -> None:
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        service = Resource.create({"service.name": "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=service)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._start_span = self._provider.get_tracer("baton").start_span
        self._model = model

    def export(self, timeline: Timeline, headers: Mapping[str, str]) -> None:
        """Export a timeline, under the caller's own span if the headers name one."""
        at_ns = round(timeline.began_at * 1e9)
        caller = TraceContextTextMapPropagator().extract(headers)
        whole = self._start_span("llm_request", caller, SpanKind.SERVER, start_time=at_ns)
        whole.set_attributes(
            {
                "gen_ai.request.id": timeline.label or timeline.id,
                "gen_ai.response.id": timeline.id,
                "gen_ai.response.model": self._model,
                "gen_ai.response.finish_reasons": [str(timeline.outcome)],
                "gen_ai.usage.prompt_tokens": timeline.prompt_tokens,
                "gen_ai.usage.completion_tokens": timeline.completion_tokens,
                "baton.cached_tokens": timeline.cached_tokens,
                "baton.recoveries": timeline.recoveries,
            }
        )
        if timeline.outcome == "error":
            whole.set_status(StatusCode.ERROR)
        for span in timeline.spans:
            part = self._start_span(span.stage, set_span_in_context(whole), start_time=at_ns)
            if span.worker:
                part.set_attribute("baton.worker", span.worker)
            at_ns += round(span.seconds * 1e9)
            part.end(at_ns)
        whole.end(at_ns)

    def close(self) -> None:
        self._provider.shutdown()
