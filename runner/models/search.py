"""Greedy decoding, beam search and sampling for the built-in models. Pretrained ones use that of `transformers`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

State = list[Tensor]  # what a model carries from one step to the next; each tensor's first dimension is the rows
Step = Callable[[Tensor, State], tuple[Tensor, State]]  # the newest tokens [B, T] -> the next one's logits [B, V]


@dataclass(frozen=True)
class Search:
    """How the tokens of an answer are chosen."""

    max_length: int  # the most new tokens, the stop token included
    stop_ids: list[int]
    beams: int = 1
    temperature: float | None = None  # None takes the likeliest tokens, and a number samples
    top_p: float = 1.0


def search(step: Step, start: Tensor, state: State, settings: Search) -> list[list[int]]:
    """Return the tokens that follow each row of `start` [B, T]. They end in a stop token, unless the limit came first.

    Beams are extended by their summed log-probability. The winner has the best mean, so that short answers are not
    favoured. A row leaves the batch as soon as all its beams have stopped.
    """
    beams, device = settings.beams, start.device
    stop_ids = torch.tensor(settings.stop_ids, device=device)
    rows = torch.arange(len(start), device=device)
    newest, state = start.repeat_interleave(beams, 0), [part.repeat_interleave(beams, 0) for part in state]
    written = newest[:, :0]
    scores = torch.zeros(len(rows), beams, device=device)
    scores[:, 1:] = -torch.inf  # all beams start alike, so only one of them is extended at first
    lengths = torch.zeros_like(scores, dtype=torch.long)
    stopped = torch.zeros_like(scores, dtype=torch.bool)
    answers: list[list[int]] = [[] for _ in start]
    while len(rows):
        logits, state = step(newest, state)
        gains = logits.float().log_softmax(-1).unflatten(0, (-1, beams))  # [rows, beams, vocabulary]
        gains[stopped] = -torch.inf
        gains[..., settings.stop_ids[0]].masked_fill_(stopped, 0)  # a beam that has stopped keeps its score
        totals = (scores[..., None] + gains).flatten(1)
        chosen = totals.topk(beams).indices if settings.temperature is None else _draw(logits.float(), settings)
        scores, parents, tokens = totals.gather(1, chosen), chosen // gains.shape[2], chosen % gains.shape[2]
        lengths = (lengths + ~stopped).gather(1, parents)
        stopped = torch.isin(tokens, stop_ids) | scores.isneginf()
        sources = parents + beams * torch.arange(len(rows), device=device)[:, None]
        written = torch.cat([written[sources], tokens[..., None]], dim=2)
        done = stopped.all(1) | (written.shape[2] == settings.max_length)
        for place in done.nonzero().flatten().tolist():
            best = (scores[place] / lengths[place]).argmax()
            answers[int(rows[place])] = written[place, best, : lengths[place, best]].tolist()
        rows, scores, lengths, stopped = (values[~done] for values in (rows, scores, lengths, stopped))
        written = written[~done].flatten(0, 1)
        newest = written[:, -1:]
        if beams > 1 or done.any():
            state = [part[sources[~done].flatten()] for part in state]
    return answers


def _draw(logits: Tensor, settings: Search) -> Tensor:
    """Sample a token [B, 1] from the fewest likeliest ones whose probabilities add up to `top_p`."""
    assert settings.temperature is not None
    probabilities, order = (logits / settings.temperature).softmax(-1).sort(descending=True)
    if settings.top_p < 1:
        probabilities = probabilities.masked_fill(probabilities.cumsum(1) - probabilities >= settings.top_p, 0)
    return order.gather(1, torch.multinomial(probabilities, 1))
