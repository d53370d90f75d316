"""Tiny models whose greedy output is varied, yet can be drafted.

They write lower-case letters, each of them decided by the token three before it. The last layer's
attention is set by hand to fetch the two tokens before the current one. So the final state tells
Medusa what comes next, while EAGLE, which reads only earlier layers, has to attend for itself. The
other weights are random and overrule a few letters in a hundred, so some drafts are rejected.
"""

import torch
import transformers

from tests.support.models import VOCAB_SIZE, byte_tokenizer, llama, neo

LETTERS = 26
HEAD_DIM = 64
WAVES = 16
LAGS = 1, 2  # one attention head for each
# The residual stream begins with three one-hot letters: the current one, and one for each lag.
SLOTS = [slice(lag * LETTERS, (lag + 1) * LETTERS) for lag in (0, *LAGS)]
NOISE = 0.02
OVERRULING = 0.13


@torch.no_grad()
def predictable_model(family, folder):
    """`family` is "neo", which has a window of 24 in every other layer, or "llama"."""
    make_config, set_lags = {"neo": (_neo, _neo_lags), "llama": (_llama, _llama_lags)}[family]
    model = transformers.AutoModelForCausalLM.from_config(make_config())
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.normal_(float(is_gain), NOISE, generator=generator)

    identity = torch.eye(LETTERS)
    embedding = model.get_input_embeddings().weight
    embedding[:, SLOTS[-1].stop] += 3  # a constant, from which EAGLE learns to attend by position
    embedding[:, SLOTS[0]] += 4 * identity[torch.arange(VOCAB_SIZE) % LETTERS]
    values, out = set_lags(model)
    for head, lag in enumerate(LAGS):
        rows = slice(head * HEAD_DIM, head * HEAD_DIM + LETTERS)
        values.weight[rows, SLOTS[0]] += identity
        out.weight[SLOTS[lag], rows] += 0.4 * identity
    letters = model.lm_head.weight[ord("a") : ord("a") + LETTERS]
    letters.normal_(0, OVERRULING, generator=generator)
    letters[:, SLOTS[-1].stop] = 0
    letters[:, SLOTS[-1]] = identity.roll(2, 0)  # with the offset of "a", it visits every letter

    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def _neo():
    return neo(24, tie_word_embeddings=False)


def _llama():
    config = llama(attention_bias=True)
    config.num_hidden_layers = 3
    return config


def _waves(positions, frequencies):
    angles = torch.outer(torch.as_tensor(positions).float(), frequencies)
    return angles.cos(), angles.sin()


def _neo_lags(model):
    """A key is its position, as waves, and a query is those waves turned back by the lag."""
    attention, table = model.transformer.h[-1].attn.attention, model.transformer.wpe.weight
    frequencies = torch.linspace(0.2, 3, WAVES)
    table[:, -2 * WAVES :] = 0.5 * torch.cat(_waves(range(len(table)), frequencies), 1)
    for head, (cos, sin) in enumerate(zip(*_waves(LAGS, frequencies), strict=True)):
        turn = torch.eye(2).kron(cos.diag()) + torch.tensor([[0, 1], [-1, 0]]).kron(sin.diag())
        for projection, block in (attention.q_proj, turn), (attention.k_proj, torch.eye(2 * WAVES)):
            projection.weight[head * HEAD_DIM :][: 2 * WAVES, -2 * WAVES :] += 0.7 * block
    return attention.v_proj, attention.out_proj


def _llama_lags(model):
    """RoPE turns constant queries and keys so that they agree at the lag."""
    attention = model.model.layers[-1].self_attn
    attention.q_proj.weight[: len(LAGS) * HEAD_DIM] = 0
    attention.k_proj.weight[:HEAD_DIM] = 0
    attention.k_proj.bias[:WAVES] = 8
    queries = attention.q_proj.bias.view(-1, 2, HEAD_DIM // 2)[: len(LAGS), :, :WAVES]
    cos, sin = _waves(LAGS, model.model.rotary_emb.inv_freq[:WAVES])
    queries[:] = 8 * torch.stack([cos, -sin], 1)
    return attention.v_proj, attention.o_proj
