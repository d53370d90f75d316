"""Tiny models in compressed-tensors' FP8 format, each with a float32 twin for `transformers`."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import reference_model

FP8, LARGEST = torch.float8_e4m3fn, 448
IGNORED = "lm_head", "re:.*gate$"
STATIC_SCALE = 2.0**-5  # no input of these models reaches 448 times this


def scheme(strategy, dynamic=False):
    fixed = {"num_bits": 8, "type": "float", "symmetric": True, "observer": "minmax"}
    unused = {"group_size": None, "block_structure": None, "actorder": None}
    return fixed | unused | {"strategy": strategy, "dynamic": dynamic}


INPUTS = {"dynamic": scheme("token", dynamic=True), "static": scheme("tensor"), None: None}


def quantization_config(weights="channel", inputs="dynamic", /, **group):
    own = {"weights": scheme(weights), "input_activations": INPUTS[inputs]}
    own |= {"targets": ["Linear"], "output_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": own | group},
        "ignore": list(IGNORED),
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


class Quantized(NamedTuple):
    """An FP8 checkpoint, its dequantized twin, and its activation scheme."""

    folder: Path
    twin: Path
    inputs: str | None


def quantize(source, root, weights="channel", inputs="dynamic"):
    folder, twin = (shutil.copytree(source, root / name) for name in ("fp8", "twin"))
    plain, stored = load_file(twin / "model.safetensors"), {}
    for name in [name for name in plain if re.search(r"(_proj|\.w\d)\.weight", name)]:
        # Rows and matrices of unlike sizes, so that a scale in the wrong place shows.
        matrix = plain[name] * (0.5 + plain[name][:, :1].abs() * 8) * (0.6 + len(stored) % 5 / 8)
        peaks = matrix.abs().amax(1, keepdim=True) if weights == "channel" else matrix.abs().max()
        scales = (torch.atleast_1d(peaks) / LARGEST).bfloat16()
        values = (matrix / scales).clamp(-LARGEST, LARGEST).to(FP8)
        stored |= {name: values, f"{name}_scale": scales}
        if inputs == "static":
            stored[name.replace(".weight", ".input_scale")] = torch.tensor([STATIC_SCALE])
        plain[name] = values.float() * scales
    save_file(plain, twin / "model.safetensors")
    save_file(plain | stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config(weights, inputs)
    (folder / "config.json").write_text(json.dumps(config))
    return Quantized(folder, twin, inputs)


def rounded_to_fp8(x, scale=None):
    scale = x.abs().amax(-1, keepdim=True) / LARGEST if scale is None else scale
    return (x / scale).clamp(-LARGEST, LARGEST).to(FP8).to(x.dtype).mul_(scale)


@torch.inference_mode()
def logprobs_with_rounded_inputs(quantized, prompt):
    """Run `transformers`, with the input of each quantized module rounded as the format says."""
    model = reference_model.__wrapped__(str(quantized.twin))
    scale = STATIC_SCALE if quantized.inputs == "static" else None
    for name, module in model.named_modules():
        if name.endswith(("_proj", ".experts")):
            module.register_forward_pre_hook(lambda _, x: (rounded_to_fp8(x[0], scale), *x[1:]))
    return model(torch.tensor([prompt])).logits[0].log_softmax(-1)
