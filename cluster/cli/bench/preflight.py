"""One short request before the load, so that a mistake gets a line and not a table of errors."""

import secrets

from cluster.cli.bench.client import LoadClient
from cluster.cli.bench.outcome import BenchRequest
from cluster.cli.bench.prompts import Prompts
from cluster.cli.bench.settings import Settings
from cluster.cli.bench.traffic import Traffic, request_fields
from cluster.cli.common.fetching import key_error
from cluster.cli.common.server_text import printable
from workers.config.errors import StartupError

PROMPT_TOKENS, OUTPUT_TOKENS = 16, 4
MAX_TOKENS = 10**7  # where a server does not tell its context


async def check(client: LoadClient, traffic: Traffic, settings: Settings, has_key: bool) -> None:
    models = await client.models()
    if models and client.model not in models:
        listed = printable(", ".join(models))
        raise StartupError(f"the server has no model {client.model!r}, only {listed}")
    _check_context(traffic, settings, models.get(client.model) or MAX_TOKENS)
    # Not the run's seed, so that this leaves none of the run's prompts in a cache.
    prompts = Prompts(secrets.randbits(64), settings.prompts, settings.vocab_size)
    request = BenchRequest(prompts.make(0, PROMPT_TOKENS), OUTPUT_TOKENS, request_fields(settings))
    if error := (await client.stream(request)).error:
        if error.startswith(("status 401", "status 403")):
            raise key_error(sent=has_key)
        raise StartupError(f"a trial request failed with {error}{_hint(error, settings)}")


def _check_context(traffic: Traffic, settings: Settings, context: int) -> None:
    if traffic.longest_tokens > context:
        flags = (
            "--prompt-scale, --output-scale or --max-prompt-tokens"
            if settings.trace
            else "--prompt-tokens, --shared-tokens, --output-tokens or --turns"
        )
        raise StartupError(
            f"the longest request has {traffic.longest_tokens:,} tokens with its answer, but at "
            f"most {context:,} fit: lower {flags}"
        )


def _hint(error: str, settings: Settings) -> str:
    if error.startswith("wrong length") or "ignore_eos" in error:
        return """ (if the server lacks ignore_eos, add --fields '{"ignore_eos": null}')"""
    if error.startswith(("status 400", "status 422")) and settings.prompts == "tokens":
        return " (if the ids are at fault, set --vocab-size, or --prompts text or chat)"
    if error.startswith(("status 404", "status 405")):
        return " (check the URL, --model and --prompts)"
    return ""
