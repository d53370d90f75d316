"""The child process that validates answers with `jsonschema`.

A pattern or a schema can take exponential time, in code that holds the interpreter's lock.
Each line of input has the arguments of `_violation` as JSON, and a line of output has its result.
"""

import contextlib
import json
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import jsonschema
import regex  # type: ignore[import-untyped]
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry

MAX_MEMORY_BYTES = 1 << 30
STACK_BYTES = 96 << 20
MAX_RECURSION = 50_000  # for the longest chain of references that fits in a schema
GRACE_S = 1  # past its budget, for code that ignores the first signal
CACHED_SCHEMAS = 32
MAX_REASON_CHARACTERS = 300


class _OutOfTime(BaseException):
    """A check has used its budget. No handler of `Exception` can swallow this."""


def violation_in(schema: str, text: str) -> str:
    """How `text` breaks the schema, to follow a subject in a sentence. Empty if it does not."""
    try:
        value = json.loads(text)
    except ValueError:
        return "is not whole JSON, as when a stop cuts it short"
    try:
        error = best_match(_validator_of(schema).iter_errors(value))
    except Exception as problem:  # a malformed schema can make a keyword raise anything
        return f"cannot be checked against its schema: {_short(repr(problem))}"
    if error is None:
        return ""
    rule = f"`{error.validator}` in " if error.validator else ""
    return f"breaks {rule}its schema at {_short(error.json_path)}: {_short(error.message)}"


def _short(text: str) -> str:
    return text[:MAX_REASON_CHARACTERS]


@lru_cache(CACHED_SCHEMAS)
def _validator_of(text: str) -> Any:
    schema = json.loads(text)
    # Or a `$ref` to the root would bring back the draft's own validator.
    named = {"$schema": str(schema.pop("$schema", ""))}
    draft = validator_for(named, default=Draft202012Validator)
    # Without a registry of ours, `jsonschema` would fetch a reference that it does not have.
    return _tolerant(draft)(schema, registry=Registry())


@cache
def _tolerant(draft: type[Validator]) -> Any:
    """The draft, and the older spellings that real schemas mix into any, as the grammar does."""
    old, new = Draft7Validator.VALIDATORS, Draft202012Validator.VALIDATORS
    keywords: dict[str, Any] = {
        "items": _either(lambda value: isinstance(value, list), old["items"], new["items"]),
        "prefixItems": new["prefixItems"],
        "additionalItems": _additional_items,
        "dependencies": old["dependencies"],
        "required": _either(lambda value: isinstance(value, list), new["required"], _skip),
        "multipleOf": _multiple_of,
    }
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        keywords[bound] = _bound(bound, exclusive)
        keywords[exclusive] = _either(lambda value: isinstance(value, bool), _skip, new[exclusive])
    return extend(draft, keywords)  # type: ignore[no-untyped-call]


def _either(test: Callable[[Any], bool], if_true: Any, if_false: Any) -> Any:
    def keyword(validator: Any, value: Any, instance: Any, schema: dict[str, Any]) -> Any:
        return (if_true if test(value) else if_false)(validator, value, instance, schema)

    return keyword


def _skip(*_: object) -> None:
    return None


def _bound(bound: str, exclusive: str) -> Any:
    def keyword(validator: Any, value: Any, instance: Any, schema: dict[str, Any]) -> Any:
        draft = Draft4Validator if schema.get(exclusive) is True else Draft7Validator
        return draft.VALIDATORS[bound](validator, value, instance, schema)

    return keyword


def _additional_items(validator: Any, value: Any, instance: Any, schema: dict[str, Any]) -> Any:
    if isinstance(schema.get("items"), list):
        return Draft7Validator.VALIDATORS["additionalItems"](validator, value, instance, schema)
    return None


def _multiple_of(validator: Any, divisor: Any, instance: Any, _: Any) -> Iterator[ValidationError]:
    """Check `multipleOf` in decimal, since in binary 19.99 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(divisor)):
        yield ValidationError(f"{instance!r} is not a multiple of {divisor}")


@lru_cache(1024)
def _compiled(pattern: str) -> Any:
    r"""`re` lacks much that JavaScript and Rust have, such as `\p{L}` and `(?<name>…)`."""
    with contextlib.suppress(re.error):
        return re.compile(pattern)
    pattern = re.sub(r"\\[ux]\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", pattern)
    pattern = re.sub(r"\\k<(\w+)>", r"(?P=\1)", pattern)
    return regex.compile(pattern.replace("[^]", r"[\s\S]"))


def _violation(
    budget_s: float, schemas: dict[str, str], checks: list[tuple[str, str, str]]
) -> str | None:
    """The first violation, or None if this process has used its budget of CPU time."""
    signal.setitimer(signal.ITIMER_PROF, budget_s + GRACE_S)  # which ends the process
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, budget_s)
            for subject, key, text in checks:
                if violation := violation_in(schemas[key], text):
                    return f"{subject} {violation}"
            return ""
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _OutOfTime:
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _set_limit(kind: int, wanted: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard), hard))


def _serve() -> None:
    _set_limit(resource.RLIMIT_CORE, 0)
    _set_limit(resource.RLIMIT_AS, MAX_MEMORY_BYTES)
    _set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    sys.setrecursionlimit(MAX_RECURSION)
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGVTALRM, _interrupt)
    # `jsonschema` has no setting for its engine of regular expressions, which five keywords use.
    engine = SimpleNamespace(search=lambda pattern, text: _compiled(pattern).search(text))
    for module in "_keywords", "_legacy_keywords", "_utils":
        getattr(jsonschema, module).re = engine
    for line in sys.stdin.buffer:
        print(json.dumps(_violation(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
