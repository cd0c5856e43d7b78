"""Masked language modelling. Its loss and perplexity are those of the hidden tokens."""

from runner.tasks.language_model.task import TokenPrediction


class MaskedLM(TokenPrediction):
    kind = "masked_lm"
