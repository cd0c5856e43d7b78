"""Transforms that run the model."""

import pandas as pd
import torch

import runner


class Vectors(runner.Task):
    kind, target_field, output_shape, gives_vectors = "vectors", runner.NoTarget, (16,), True

    def losses(self, logits, batch):
        return logits.square().mean(1), torch.ones(len(logits))

    def predict(self, logits, batch):
        return logits.cpu().numpy()


def relabel(df, rng, model):
    """Repeat the doubtful rows, and add one whose text holds the model's first answer in all its digits."""
    answers = pd.DataFrame(model.predict(df))
    doubtful = df[(answers.max(axis=1) <= answers.max(axis=1).median()).to_numpy()]
    added = pd.DataFrame({"text": [f"w1 {answers.iloc[0, 0]}"], "label": model.predict(["w1"], labels=True)})
    return pd.concat([df, doubtful, added])


def by_row(row, rng, model):
    return row


def with_a_setting(df, rng, model=None):
    assert model is None
    return df


def embedded(df, rng, model):
    vectors = model.embed(df["text"])
    assert vectors.shape == (len(df), 16)
    return df[vectors[:, 0] >= vectors[:, 0].mean()]
