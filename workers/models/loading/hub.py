"""The Hugging Face hub: commits, downloads, and the errors that are worth another try.

`NAME@COMMIT` is a pinned name. It means the same files on every node, whenever they are fetched.
The hub's client is imported late, as it takes 10 MB that most processes can do without.
"""

import contextlib
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from workers.config.errors import StartupError

logger = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_REVISION = "main"
RETRY_DEADLINE_S = 60.0  # from the first failure
CACHED_RETRY_DEADLINE_S = 5.0  # the deadline where a cached commit can serve instead
MAX_DEADLINE_RESTARTS = 10  # a download that only ever stalls takes long too
FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 15.0
ANSWER_TIMEOUT_S = 20.0
_COMMIT = "[0-9a-f]{40}"


def split_pinned(model: str) -> tuple[str, str | None]:
    """The hub name, and the commit if `model` is pinned."""
    match = re.fullmatch(f"(.+)@({_COMMIT})", model)
    return (match[1], match[2]) if match else (model, None)


def is_commit(revision: str) -> bool:
    return re.fullmatch(_COMMIT, revision) is not None


def resolve_commit(name: str, revision: str) -> str:
    """The commit of a branch or a tag. If the hub will not say, it is the one last cached."""
    from huggingface_hub import constants, errors

    if is_commit(revision):
        return revision
    cached = _cached_commit(name, revision)
    patience_s = CACHED_RETRY_DEADLINE_S if cached else RETRY_DEADLINE_S
    try:
        return _with_retries(name, lambda: _ask_commit(name, revision), patience_s)
    except StartupError as error:
        is_wrong = errors.HFValidationError, errors.RevisionNotFoundError
        if not cached or isinstance(error.__cause__, is_wrong):
            raise
        logger.log(
            logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING,
            "Using the cached commit %s for %s of %s, as the hub did not name one: %s",
            cached,
            revision,
            name,
            _one_line(error.__cause__),
        )
        return cached


def remember_commit(name: str, revision: str, commit: str) -> None:
    """Lets a later start find the commit offline. A download by commit does not record this."""
    cached = _cached_commit(name, revision)
    if commit in (revision, cached):
        return
    # The cache may be shared with a program that has since seen a later commit.
    if cached and not _is_latest(name, revision, commit):
        return
    ref = _ref_file(name, revision)
    with contextlib.suppress(OSError):  # the cache may be read-only
        ref.parent.mkdir(parents=True, exist_ok=True)
        staged = ref.with_name(f".{secrets.token_hex(8)}")  # other nodes may be reading it
        staged.write_text(commit)
        os.replace(staged, ref)


def download_snapshot(model: str, patterns: list[str], ignored: list[str]) -> Path:
    from huggingface_hub import get_session, snapshot_download

    name, commit = split_pinned(model)

    def fetch() -> str:
        # The client would wait for ever for a list of files.
        get_session().timeout = ANSWER_TIMEOUT_S
        return snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=ignored
        )

    return Path(_with_retries(model, fetch, RETRY_DEADLINE_S, MAX_DEADLINE_RESTARTS)).resolve()


def _ask_commit(name: str, revision: str) -> str:
    from huggingface_hub import HfApi

    return str(HfApi().model_info(name, revision=revision, timeout=ANSWER_TIMEOUT_S).sha)


def _is_latest(name: str, revision: str, commit: str) -> bool:
    try:
        return _ask_commit(name, revision) == commit
    except Exception:  # the hub's client passes on those of its HTTP library
        return False


def _cached_commit(name: str, revision: str) -> str | None:
    try:
        return _ref_file(name, revision).read_text().strip()
    except (OSError, ValueError):  # the second for a name that no path can hold
        return None


def _ref_file(name: str, revision: str) -> Path:
    from huggingface_hub import constants

    folder = f"models--{name.replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE, folder, "refs", revision)


def _with_retries(model: str, call: Callable[[], T], patience_s: float, restarts: int = 0) -> T:
    """Tries until `patience_s` after the first failure.

    An attempt that lasts longer than that has probably made progress, so up to `restarts` of them
    count as a first failure again.
    """
    deadline_s, pause_s = None, FIRST_PAUSE_S
    while True:
        started_s = time.monotonic()
        try:
            return call()
        except Exception as error:
            now_s = time.monotonic()
            if deadline_s is None:
                deadline_s = now_s + patience_s
            elif restarts and now_s - started_s > patience_s:
                deadline_s, pause_s, restarts = now_s + patience_s, FIRST_PAUSE_S, restarts - 1
            if not _is_transient(error) or now_s + pause_s > deadline_s:
                raise StartupError(_explain(model, error)) from error
            reason = _one_line(error)
            logger.warning("The hub failed for %s; retrying in %g s: %s", model, pause_s, reason)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


def _one_line(error: BaseException | None) -> str:
    return " ".join(str(error).split())


def _is_transient(error: BaseException) -> bool:
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return False
    if status := _http_status(error):
        return status in (408, 429) or status >= 500
    # The base class of the HTTP library's errors, whichever library this client uses.
    (http_error, *_) = errors.HfHubHTTPError.__bases__
    # Xet, which carries the weights, reports a broken transfer as a RuntimeError.
    kinds = http_error, ConnectionError, TimeoutError, RuntimeError
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _explain(model: str, error: Exception) -> str:
    from huggingface_hub import errors, get_token

    if isinstance(error, errors.HFValidationError):
        return f"model {model!r} is neither a folder nor a hub name"
    failure = f"model {model!r} is not a folder, and the hub did not give it"
    if _http_status(error) not in (401, 403):
        return f"{failure}: {error}"
    node = socket.gethostname()
    if get_token():
        return f"{failure} for the token (HF_TOKEN) of the node {node}: {error}"
    return (
        f"{failure} to the node {node}, which has no HF_TOKEN. A private or gated model needs one"
        f" on every node, in the environment that Ray starts in: {error}"
    )


def _http_status(error: BaseException) -> int | None:
    from huggingface_hub import errors

    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
