"""Model families. Each reads its `config.json`, and says which layers its models have.

To add one:

1. Subclass `DecoderConfig`. Give its `ARCHITECTURE`, and a field for each of its options, with the
   default that `transformers` has. Then override what differs from Llama: `mixer` and
   `feed_forward` return the specs of a layer's two parts, `windows` gives each layer's window, and
   `tensor_name` maps other tensor names.
2. Add its `model_type` to `FAMILIES` in `registry.py`.
3. Add a tiny config to `CONFIGS` and `FAMILIES` in `tests/support/models.py`, with windows and
   caps small enough to matter. The split, two ranks and the GPU cases then cover it.
4. Add a published config to `tests/workers/models/test_model_configs.py`.

A new kind of layer is a file in `layers/`. If it builds its projections through `LayerLoader`, it
works in every weight format. An architecture that shares little with Llama implements `Model`
itself, as `gpt_neo.py` does.
"""
