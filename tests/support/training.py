"""A few seconds of seeded training, on a tiny target's own greedy output."""

from functools import lru_cache

import torch
from torch.nn.functional import cross_entropy

from tests.support.heads import DRAFT_VOCAB_SIZE, new_heads, reference_states, save_heads
from tests.support.models import prompt_of
from tests.support.reference import reference_model

TEXTS, PROMPT_TOKENS, NEW_TOKENS = 16, 200, 100
STEPS = 130
DRAFTS = 4
LEARNING_RATE = 5e-3


def trained_heads(target_folder, kind, folder):
    torch.set_num_threads(1)  # as fast at this size, and the same result with any number of cores
    target, heads = reference_model(target_folder), new_heads(target_folder, kind)
    texts, states = _training_set(target_folder)
    if kind == "eagle3":
        counts = texts[:, PROMPT_TOKENS:].flatten().bincount(minlength=target.config.vocab_size)
        heads.set_vocabulary(counts.argsort(descending=True, stable=True)[:DRAFT_VOCAB_SIZE])
    loss = {"eagle3": _eagle_loss, "medusa": _medusa_loss}[kind]
    optimizer = torch.optim.Adam(heads.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEPS)
    for step in range(STEPS):
        batch = [step % TEXTS]
        optimizer.zero_grad()
        loss(heads, target, texts[batch], [state[batch] for state in states]).backward()
        optimizer.step()
        schedule.step()
    return save_heads(heads, folder)


def greedy_texts(target, prompts, new_tokens=NEW_TOKENS):
    prompts = torch.tensor(prompts)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    mask = torch.ones_like(prompts)
    return target.generate(prompts, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)


@lru_cache(1)
def _training_set(target_folder):
    """The target's texts and its hidden states over them, which serve heads of every kind."""
    prompts = [prompt_of(PROMPT_TOKENS, f"train {i}") for i in range(TEXTS)]
    texts = greedy_texts(reference_model(target_folder), prompts)
    return texts, reference_states(target_folder, texts)


def _eagle_loss(eagle, target, texts, states):
    # The target's choice in the prompts too, since its own output is regular enough to memorise.
    chosen = target.lm_head(states[-1][:, 1:-1]).argmax(-1)
    labels = torch.where(eagle.t2d, eagle.t2d.cumsum(0) - 1, -100)[chosen]
    tokens, hidden = texts[:, 1:-1], eagle.fuse(states)[:, :-2]
    # Runs of rows with the target's state take turns with runs that are drafted from them.
    depths = torch.arange(tokens.shape[1])[:, None] % (DRAFTS + 2)
    for depth in range(1, DRAFTS):
        with torch.no_grad():
            own = eagle(target, tokens, hidden).roll(1, 1)
        hidden = torch.where(depths == depth, own, hidden)
    logits = eagle.lm_head(eagle.norm(eagle(target, tokens, hidden)))
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def _medusa_loss(medusa, target, texts, states):
    hidden, generated = states[-1][:, PROMPT_TOKENS - 1 :], texts[:, PROMPT_TOKENS:]
    return sum(
        cross_entropy(head(hidden[:, : -ahead - 1]).flatten(0, 1), generated[:, ahead:].flatten())
        for ahead, head in enumerate(medusa, 1)
    )
