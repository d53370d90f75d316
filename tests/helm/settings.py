"""`python -m tests.helm.settings` copies Baton's settings into the chart's schema."""

import json
import re

from cluster.config.settings import Config
from tests.support.chart import CHART

SCHEMA = CHART / "values.schema.json"

# The chart sets these from values of its own, or they have no meaning in it.
NOT_UNDER_BATON = {"model", "device", "host", "port", "address", "api_key", "allow_no_api_key"}
NOT_UNDER_BATON |= {"ingress", "ingress_resource", "tensor_parallel"} | {
    name.format(role)
    for role in ("prefill", "decode")
    for name in ("{}", "max_{}", "{}_cpus", "{}_gpus", "{}_resource", "{}_tensor_parallel")
}


def current_schema() -> str:
    settings = Config.model_json_schema()["properties"]
    lines = [
        f'      "{name}": {json.dumps(_rule(field))}'
        for name, field in settings.items()
        if name not in NOT_UNDER_BATON
    ]
    block = re.search(r'^    "baton": .*?\n(.*?)^    }},', SCHEMA.read_text(), re.M | re.S)
    return block.string[: block.start(1)] + ",\n".join(lines) + "\n" + block.string[block.end(1) :]


def _rule(field):
    rule = {key: v for key, v in field.items() if key not in ("title", "description", "default")}
    match rule:
        case {"anyOf": [{"type": kind} as plain, {"type": "null"}]} if "enum" not in plain:
            return plain | {"type": [kind, "null"]}  # for a plainer message than anyOf's
    return rule


if __name__ == "__main__":
    SCHEMA.write_text(current_schema())
