"""Replacing a config's hub names by pinned ones, so that every process loads the same commit."""

from collections.abc import Callable, Iterator

from cluster.config import Config
from workers.errors import StartupError
from workers.models import hub
from workers.models.files import local_folder

_REVISION_SETTINGS = {"model": "revision", "draft_model": "draft_revision"}


def pin_models(config: Config, resolve: Callable[[str, str], str] = hub.resolve_commit) -> Config:
    """`resolve` gives the commit for a name and a revision. A pinned config is left as it is."""
    update: dict[str, object] = {"served_model_name": config.model_names}
    for setting, name, revision in hub_models(config):
        update[setting] = f"{name}@{resolve(name, revision)}"
        update[_REVISION_SETTINGS[setting]] = None
    return config.model_copy(update=update)


def remember_commits(config: Config, pinned: Config) -> None:
    """Records in this node's cache what `config` came to mean. Call it once the files are there."""
    for setting, name, revision in hub_models(config):
        _, commit = hub.split_pinned(getattr(pinned, setting))
        if commit:
            hub.remember_commit(name, revision, commit)


def hub_models(config: Config) -> Iterator[tuple[str, str, str]]:
    """The setting, the name and the revision of each model that is yet to be pinned."""
    for setting, revision_setting in _REVISION_SETTINGS.items():
        name, revision = getattr(config, setting), getattr(config, revision_setting)
        has_files = name and (setting, name) != ("draft_model", "ngram")
        if has_files and not local_folder(name) and not hub.split_pinned(name)[1]:
            yield setting, name, revision or hub.DEFAULT_REVISION
        elif revision:
            raise StartupError(f"{revision_setting} does nothing unless {setting} is a hub name")
