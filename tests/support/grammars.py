"""A schema whose every instance is short, so that even a random model finishes one."""

import json
import re

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-z]{20,30}$"},
        "sizes": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 6, "maxItems": 9},
        "ok": {"type": "boolean"},
    },
    "required": ["code", "sizes", "ok"],
    "additionalProperties": False,
}


def assert_fits_schema(text):
    value = json.loads(text)
    assert list(value) == ["code", "sizes", "ok"] and isinstance(value["ok"], bool)
    assert re.fullmatch("[a-z]{20,30}", value["code"])
    assert 6 <= len(value["sizes"]) <= 9 and set(value["sizes"]) <= {1, 22, 333}
