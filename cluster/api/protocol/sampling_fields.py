"""The sampling options that both a body and `generation_config.json` may set."""

from pydantic import Field

from cluster.api.protocol.body import Body


class SamplingFields(Body):
    """Those options, with their ranges and the defaults that hold if neither sets them."""

    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1e-3, le=1e3)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
