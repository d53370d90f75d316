"""Seeded traffic for replays."""

from itertools import count
from random import Random

from cluster.cli.common.trace import ID_TOKENS, TraceRow


def phases(seed, *specs):
    """Poisson arrivals. A phase is (seconds, requests a second, mean prompt, mean answer)."""
    random, rows, end_s = Random(seed), [], 0.0
    for seconds, rate, *means in specs:
        now_s, end_s = end_s, end_s + seconds
        while (now_s := now_s + random.expovariate(rate)) < end_s:
            lengths = (round(mean * random.uniform(0.5, 1.5)) for mean in means)
            rows.append(TraceRow(len(rows) + 1, now_s, *lengths))
    return rows


def conversations(seed, total, rate, first_tokens=8000, continue_chance=0.6, think_s=30):
    """Conversations of several turns. `rate` begin each second, on one of four system prompts."""
    random, new_ids, turns, start_s = Random(seed), count(4), [], 0.0
    for _ in range(total):
        now_s = start_s = start_s + random.expovariate(rate)
        tokens, ids = ID_TOKENS + round(random.expovariate(1 / first_tokens)), [random.randrange(4)]
        while True:
            ids += [next(new_ids) for _ in range(len(ids), tokens // ID_TOKENS)]
            turns.append((now_s, tokens, answer := random.randint(20, 300), tuple(ids)))
            if random.random() > continue_chance:
                break
            now_s += 5 + random.expovariate(1 / think_s)
            tokens += answer + random.randint(20, 1500)
    return [TraceRow(line, *turn) for line, turn in enumerate(sorted(turns), 1)]
