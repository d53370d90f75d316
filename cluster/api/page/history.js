// What happened in any span of time, from differences of each ingress's own counters.

import { sum } from "./numbers.js";

export const KEPT_S = 180;
export const WINDOW_S = 10;

export class History {
  #last = new Map(); // by ingress, and kept while one is missing from the polls
  #changes = [];

  add(now, ingresses) {
    this.began ??= now;
    this.now = now;
    for (const { id, counts, latencies } of ingresses) {
      const { first_token, between_tokens } = latencies;
      this.bounds = { first_token: first_token.bounds, between_tokens: between_tokens.bounds };
      const counters = {
        tokens: [counts.generated_tokens, counts.prompt_tokens, counts.cached_tokens],
        first_token: first_token.counts,
        between_tokens: between_tokens.counts,
      };
      // The first sight of an ingress, or of its restart, is only a baseline.
      const last = this.#last.get(id);
      const gained = last && difference(counters, last.counters);
      if (gained) this.#changes.push({ from: last.at, to: now, gained });
      this.#last.set(id, { at: now, counters });
    }
    const oldest = now - KEPT_S - WINDOW_S;
    this.#changes = this.#changes.filter(({ to }) => to > oldest);
    for (const [id, { at }] of this.#last) if (at < oldest) this.#last.delete(id);
  }

  // Each counter's gain per second in the window that ends then, or null if none was seen.
  // A change is spread over the time between its two polls, however long that was.
  ratesAt(end) {
    const start = Math.max(this.began, end - WINDOW_S);
    let rates = null;
    for (const { from, to, gained } of this.#changes) {
      const overlap = Math.min(to, end) - Math.max(from, start);
      if (overlap <= 0) continue;
      const weight = overlap / (to - from) / (end - start);
      rates = combine(gained, rates, (gain, rate) => rate + weight * gain);
    }
    return rates;
  }
}

// Interpolated within its bucket, as Prometheus does. Null with no samples.
export function quantile(share, counts, bounds) {
  let rank = share * sum(counts);
  if (!rank) return null;
  for (const [index, bound] of bounds.entries()) {
    const below = bounds[index - 1] ?? 0;
    if (rank <= counts[index]) return below + ((bound - below) * rank) / counts[index];
    rank -= counts[index];
  }
  return bounds.at(-1);
}

function difference(counters, earlier) {
  const gained = combine(counters, earlier, (now, then) => now - then);
  return Object.values(gained).flat().every((gain) => gain >= 0) ? gained : null;
}

function combine(first, second, operation) {
  const entries = Object.entries(first).map(([name, values]) => [
    name,
    values.map((value, index) => operation(value, second?.[name][index] ?? 0)),
  ]);
  return Object.fromEntries(entries);
}
