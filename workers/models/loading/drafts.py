"""From the `draft_model` setting to what drafts tokens for the target."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workers.backends.attention import AttentionShape
from workers.backends.base import Backend
from workers.config.errors import StartupError
from workers.config.settings import BUILT_IN_DRAFTS, WorkerConfig
from workers.models.base import Embed, Model, SharedLayers
from workers.models.families import redrafter
from workers.models.families.eagle import Eagle3
from workers.models.families.eagle_config import EagleConfig
from workers.models.families.medusa import Medusa, MedusaConfig
from workers.models.families.mtp import Mtp
from workers.models.families.redrafter import ReDrafter, ReDrafterConfig
from workers.models.layers.loader import LayerLoader
from workers.models.loading.checkpoint import CheckpointReader, RandomWeights
from workers.models.loading.files import (
    SMALL_FILES,
    WEIGHT_FILES,
    download,
    locate,
    locate_first,
    read_json,
)
from workers.models.loading.model_source import ModelSource
from workers.models.loading.mtp_source import MtpSource
from workers.models.loading.tensor_files import open_checkpoint, open_heads
from workers.models.quantization.unquantized import Unquantized
from workers.models.weights.reader import WeightReader
from workers.protocol.capacity import DraftMethod

Draft = Model | Eagle3 | Mtp | Medusa | ReDrafter
HeadsConfig = EagleConfig | MedusaConfig | ReDrafterConfig

DEFAULT_TOKENS = 8
# On a GPU, a tree costs the other drafters their overlap with the next step.
DEFAULT_BRANCHES = {"ngram": 2, "redrafter": 3}
# The settings that describe the target alone, with the values that a draft model takes.
TARGET_ONLY: dict[str, Any] = {"max_model_len": None, "hf_overrides": {}, "quantization": None}
HEADS_FILES = {"eagle3": Eagle3.FILES, "medusa": Medusa.FILES, "redrafter": ReDrafter.FILES}


class DraftSource:
    """A draft that suits the target. Its weights are neither fetched nor read yet."""

    def __init__(self, settings: WorkerConfig, target: ModelSource) -> None:
        assert settings.draft_model
        self.name = settings.draft_model
        self.kind: DraftMethod = "ngram"
        self.has_files = self.name not in BUILT_IN_DRAFTS
        self._spec: ModelSource | MtpSource | HeadsConfig
        self.shape: AttentionShape | None = None
        self.context_tokens = target.limits.context_tokens
        self.fits_float16 = True
        self._settings, self._target = settings, target
        with self._errors_named():
            if self.has_files:
                self._read_config()
            elif self.name == "mtp":
                self._spec = mtp = MtpSource(target, settings.random_weights)
                self.kind, self.shape = "mtp", mtp.shape
            if settings.draft_kv_cache_tokens and not self.shape:
                raise StartupError("it keeps no KV, so draft_kv_cache_tokens does nothing")
        self.tokens = settings.draft_tokens or DEFAULT_TOKENS
        self.branches = settings.draft_branches or DEFAULT_BRANCHES.get(self.kind, 1)

    def fetch_weights(self) -> Path | None:
        """Download the weights and return their folder. Refuse what only the tensors reveal."""
        if not self.has_files:
            return None
        if self._settings.random_weights:
            return self._folder
        with self._errors_named():
            if isinstance(self._spec, ModelSource):
                self._refuse_earlier_eagles(self._spec)
                return self._spec.fetch_weights()
            stored = open_heads(path := self._heads_file())
            if isinstance(self._spec, MedusaConfig):  # whose config.json has no sizes
                name = f"{self._spec.projection(0)}.weight"
                if name not in stored or len(shape := stored[name]().shape) != 2:
                    raise StartupError(f"{path.name} has no matrix {name}")
                self._check_sizes(*shape)
            return path.parent

    def load(self, backend: Backend, target: SharedLayers) -> tuple[Draft | None, dict[str, str]]:
        """Return the draft and the identity of its KV."""
        if self.kind == "ngram":
            return None, {}
        self.fetch_weights()
        draft: Draft
        with self._errors_named():
            if isinstance(self._spec, ModelSource):
                draft, identity = self._spec.load(backend)
            elif isinstance(self._spec, MtpSource):
                draft, identity = self._spec.load(backend, target)
            else:
                draft, identity = self._load_heads(self._spec, backend, target.embed)
        return draft, {f"draft_{name}": value for name, value in identity.items()}

    def _read_config(self) -> None:
        self._folder = locate(self.name, weights=False)
        written = read_json(self._folder / "config.json")
        self.kind = _kind_of(written)
        if self.kind == "medusa":
            self._spec = MedusaConfig(written)
        elif self.kind == "redrafter":
            self._spec = sizes = ReDrafterConfig(written)
            self._check_sizes(sizes.vocab_size, sizes.hidden_size)
        elif self.kind == "eagle3":
            if not self._target.has_taps:
                raise StartupError("EAGLE-3 needs a target of one of Baton's own families")
            self._spec = eagle = EagleConfig(written, len(self._target.shape.windows))
            self.shape = eagle.shape
            self._check_sizes(eagle.llama.vocab_size, eagle.target_hidden_size)
        else:
            settings = self._settings.model_copy(update={"model": self.name} | TARGET_ONLY)
            self._spec = model = ModelSource(settings)
            if model.shape.states:
                raise StartupError("it has recurrent state, which a draft model cannot have")
            self.shape, self.fits_float16 = model.shape, model.fits_float16
            self.context_tokens = min(self.context_tokens, model.limits.context_tokens)
            self._check_sizes(model.limits.vocab_size)

    def _check_sizes(self, vocab_size: int, hidden_size: int | None = None) -> None:
        if vocab_size != (wanted := self._target.limits.vocab_size):
            raise StartupError(f"its vocabulary has {vocab_size} tokens, and the target's {wanted}")
        if hidden_size not in (None, wanted := self._target.hidden_size):
            raise StartupError(
                f"it is for a hidden size of {hidden_size}, and the target's is {wanted}"
            )

    def _refuse_earlier_eagles(self, model: ModelSource) -> None:
        """EAGLE-1 and EAGLE-2 heads have the config of a Llama with one layer."""
        if len(model.shape.windows) == 1:
            folder = download(self.name, SMALL_FILES + WEIGHT_FILES)
            if not any(folder.glob(WEIGHT_FILES[0])) or "fc.weight" in open_checkpoint(folder):
                raise StartupError(
                    "it has one layer and no whole model in safetensors, like EAGLE-1 and EAGLE-2,"
                    " which are not supported"
                )

    def _heads_file(self) -> Path:
        return locate_first(self.name, HEADS_FILES[self.kind])

    def _load_heads(
        self, config: HeadsConfig, backend: Backend, embed: Embed
    ) -> tuple[Draft, dict[str, str]]:
        reader: WeightReader = RandomWeights(self._target.stored_dtype, backend)
        if not self._settings.random_weights:
            stored = open_heads(self._heads_file())
            stored.pop("t2d", None)  # it only repeats `d2t`
            reader = CheckpointReader(stored, backend)
        loader = LayerLoader(reader, Unquantized(), self.context_tokens)
        heads: Draft
        if isinstance(config, EagleConfig):
            heads = Eagle3(config, loader, embed)
            identity = heads.identity | {"weights": reader.fingerprint()}
        elif isinstance(config, ReDrafterConfig):
            heads, identity = ReDrafter(config, loader, embed), {}
        else:
            heads = Medusa(config, loader, self._target.hidden_size, self._target.limits.vocab_size)
            identity = {}
        reader.finish()  # variants add tensors without a word in the config
        return heads, identity

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        """Make an error say that it is about the draft, and not the target."""
        try:
            yield
        except StartupError as error:
            reason = str(error).replace(f"model {self.name!r}", "it")
            raise StartupError(f"draft_model {self.name!r}: {reason}") from error


def _kind_of(written: dict[str, Any]) -> DraftMethod:
    names = [written.get(key) for key in ("architectures", "model_type", "speculators_model_type")]
    label = str(names).lower()
    # The first EAGLE-3 heads call themselves plain Llamas.
    if "eagle3" in label or ("draft_vocab_size" in written and names[0] == ["LlamaForCausalLM"]):
        return "eagle3"
    if "eagle" in label:
        raise StartupError("EAGLE-1 and EAGLE-2 are not supported; EAGLE-3 is")
    if written.get("model_type") == redrafter.MODEL_TYPE:
        return "redrafter"
    if "medusa_num_heads" in written:
        return "medusa"
    if "medusa" in label:
        raise StartupError("vLLM's layout of Medusa is not supported; the original one is")
    if "draft_vocab_size" in written or "speculators_model_type" in written:
        raise StartupError(f"the architecture {names[2] or names[0]!r} is not supported")
    return "model"
