"""What a worker is to load, as far as the configs tell. It is the same on every rank."""

from workers.config.settings import WorkerConfig
from workers.models.loading.drafts import DraftSource
from workers.models.loading.model_source import ModelSource


class Sources:
    """The target model and its draft, if any, checked against each other."""

    def __init__(self, config: WorkerConfig) -> None:
        self.target = ModelSource(config)
        self.draft = DraftSource(config, self.target) if config.draft_model else None

    @property
    def all_fit_float16(self) -> bool:
        """True if neither model overflows float16. Ranks with no draft must pick the same dtype."""
        return self.target.fits_float16 and (not self.draft or self.draft.fits_float16)
