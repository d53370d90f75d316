"""Seeded traffic for replays."""

from itertools import count
from random import Random

from cluster.cli.common.trace import ID_TOKENS, Row


def phases(seed, *specs):
    """Each is (seconds, requests a second, mean prompt tokens, mean answer tokens)."""
    random, rows, end_s = Random(seed), [], 0.0
    for seconds, rate, *means in specs:
        now_s, end_s = end_s, end_s + seconds
        while (now_s := now_s + random.expovariate(rate)) < end_s:
            lengths = (round(mean * random.uniform(0.5, 1.5)) for mean in means)
            rows.append(Row(len(rows) + 1, now_s, *lengths))
    return rows


def conversations(seed, count_, rate, first_tokens=8000, goes_on=0.6, think_s=30):
    """`rate` of them begin each second, with one of a few system prompts."""
    random, new_ids, turns, start_s = Random(seed), count(4), [], 0.0
    for _ in range(count_):
        now_s = start_s = start_s + random.expovariate(rate)
        tokens, ids = ID_TOKENS + round(random.expovariate(1 / first_tokens)), [random.randrange(4)]
        while True:
            ids += [next(new_ids) for _ in range(len(ids), tokens // ID_TOKENS)]
            turns.append((now_s, tokens, answer := random.randint(20, 300), tuple(ids)))
            if random.random() > goes_on:
                break
            now_s += 5 + random.expovariate(1 / think_s)
            tokens += answer + random.randint(20, 1500)
    return [Row(line, *turn) for line, turn in enumerate(sorted(turns), 1)]
