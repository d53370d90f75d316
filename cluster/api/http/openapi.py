"""The OpenAPI document, made from the routes and from the classes that check their bodies."""

from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import ModelSchema, WithDefaultSchema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cluster.api.protocol.body import Body

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_ABOUT = (
    "An unknown field is ignored, and a null one takes its default."
    " A whole float counts as an integer."
    " The model's generation_config.json may replace the defaults of sampling."
)


class Operation(Route):
    """A route that the document describes: by default a POST of the `bodies`, or else a GET."""

    def __init__(
        self,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        summary: str,
        *bodies: type[Body],
        answer_type: str = "application/json",
        error_body: type[BaseModel] | None = None,  # if it is not the document's
        method: str | None = None,
    ) -> None:
        self.error_body = error_body
        self.method = method or ("POST" if bodies else "GET")
        self.summary, self.bodies, self.answer_type = summary, bodies, answer_type
        super().__init__(path, handler, methods=[self.method])


def document(
    operations: Sequence[Operation],
    needing_key: Sequence[Operation],
    model_names: list[str],
    error_body: type[BaseModel],
) -> Json:
    bodies = [body for operation in operations for body in operation.bodies]
    own_errors = dict.fromkeys(one.error_body for one in operations if one.error_body)
    models: list[type[BaseModel]] = [*bodies, error_body, *own_errors]
    _, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=_REFERENCE,
        schema_generator=_BodySchemas,
    )
    schemas = definitions["$defs"]
    for body in bodies:
        schemas[body.__name__]["properties"]["model"] = {"enum": [*model_names, None]}
    paths: Json = {}
    for one in operations:
        described = _describe(one, one in needing_key, error_body)
        paths.setdefault(one.path_format, {})[one.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve"), "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "key_header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _describe(operation: Operation, needs_key: bool, error_body: type[BaseModel]) -> Json:
    answers: Json = {operation.answer_type: {}}
    if any("stream" in body.model_fields for body in operation.bodies):
        answers["text/event-stream"] = {}
    described: Json = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in operation.param_convertors
        ],
        "responses": {
            "200": {"description": "The answer", "content": answers},
            "default": {
                "description": "An error",
                "content": _json_of(operation.error_body or error_body),
            },
        },
        "security": [{"key": []}, {"key_header": []}] if needs_key else [],
    }
    if operation.bodies:
        described["requestBody"] = {"required": True, "content": _json_of(*operation.bodies)}
    return described


def _json_of(*models: type) -> Json:
    schemas = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    return {"application/json": {"schema": {"anyOf": schemas} if len(schemas) > 1 else schemas[0]}}


class _BodySchemas(GenerateJsonSchema):
    """Generates schemas in which a field with a default may be null, and no docstring shows."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        # A docstring is for maintainers. A class describes itself to clients in this setting.
        if "description" not in (schema["cls"].model_config.get("json_schema_extra") or {}):
            generated.pop("description", None)
        return generated

    def default_schema(self, schema: WithDefaultSchema) -> JsonSchemaValue:
        inner = self.generate_inner(schema["schema"])
        nullable = self.get_union_of_schemas([inner, {"type": "null"}])
        default = schema.get("default")
        is_plain = isinstance(default, int | float | str)
        return nullable | ({"default": default} if is_plain else {})
