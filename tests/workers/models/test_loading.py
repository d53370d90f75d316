import json
import shutil
from pathlib import Path

import pytest
import transformers

from tests.support.models import CONFIGS, LLAMA3_ROPE, prompt_of
from tests.support.rig import Rig
from workers.config.errors import StartupError
from workers.config.settings import RankResources, WorkerConfig
from workers.engine.startup import load_rank
from workers.models.families.gpt_neo import GptNeoConfig


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny("llama"), tmp_path / "model"))


def start(folder, **settings):
    return load_rank(WorkerConfig(model=str(folder), device="cpu", **settings), RankResources())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "t5"}, "model_type 't5'"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, "longrope"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 100}, "gate_proj"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": 63}, "head_dim"),
        ({"rope_parameters": LLAMA3_ROPE | {"factor": None}}, "factor"),
        ({"rope_parameters": {"full_attention": LLAMA3_ROPE}}, "rope_parameters"),
        ({"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"model_type": "gpt_neo"}, "attention_types"),
    ],
)
def test_a_config_that_we_would_serve_wrongly_is_refused_by_name(folder, change, named):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=named):
        start(folder)


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"num_layers": 3, "attention_types": [[["local"], 2], [["global"], 1]]},
        {"num_attention_heads": 4, "attention_layers": ["local"] * 24},
    ],
)
def test_gpt_neos_config_is_read_as_transformers_reads_it(tmp_path, written):
    (tmp_path / "config.json").write_text(json.dumps(written | {"model_type": "gpt_neo"}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    ours = GptNeoConfig.from_dict(written).model_dump(exclude={"torch_dtype", "attention_types"})
    assert ours == {name: getattr(theirs, name) for name in ours}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_truncated_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(StartupError, match="cannot read"):
        start(folder)


@pytest.mark.parametrize("name", ["max_model_len", "kv_cache_tokens"])
def test_a_size_past_what_is_there_is_refused(folder, name):
    with pytest.raises(StartupError, match=name):
        start(folder, **{name: 10**12})


@pytest.mark.parametrize("model", ["llama", "neo-24"])
def test_random_weights_need_only_a_config_and_agree_between_workers(tmp_path, model):
    CONFIGS[model]().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="no safetensors"):
        start(tmp_path)
    rig = Rig(str(tmp_path), random_weights=True)
    runs = [rig.submit(prompt_of(40), split=split, salt=str(split)) for split in (True, False)]
    rig.finish(*runs)
    assert rig.d.status.kv_bytes_received > 0
    assert runs[0].tokens() == runs[1].tokens()
    rig.close()
