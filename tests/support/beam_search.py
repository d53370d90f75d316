"""Beam search with no cache and no shortcut: every token of every beam is a candidate."""


def search(logprobs_after, request):
    """The outputs, best first. `logprobs_after` takes an output so far."""
    beam_width, beams, done = request.n, [(0.0, [])], []
    for depth in range(1, request.max_tokens + 1):
        ranked = [
            (score + logprob, [*output, token])
            for score, output in beams
            for token, logprob in enumerate(logprobs_after(output))
        ]
        ranked.sort(key=lambda candidate: -candidate[0])
        divisor = depth**request.length_penalty
        ends = [o[-1] in request.stop_tokens or depth == request.max_tokens for _, o in ranked]
        done += [
            (s / divisor, o) for (s, o), end in zip(ranked, ends[:beam_width], strict=False) if end
        ]
        done = sorted(done, key=lambda hypothesis: -hypothesis[0])[:beam_width]
        beams = [beam for beam, end in zip(ranked, ends, strict=True) if not end][:beam_width]
        if not beams or (len(done) == beam_width and beams[0][0] / divisor <= done[-1][0]):
            break
    return [output for _, output in done]
