"""What happens once, before the first epoch: fit, and check every stage against what was fitted."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from runner.data.background import Workers
from runner.data.corpus import Corpus, take_rising
from runner.data.encoders.encoding import Encoding
from runner.data.encoders.targets import Target
from runner.data.refresh import Refresh
from runner.data.seeds import Purpose, generator
from runner.data.transforms.apply import apply_transforms

_ROWS_TO_AUGMENT = 5000


def augmented_samples(corpus: Corpus, refresh: Refresh, workers: Workers) -> list[pa.Table]:
    """What each stage's transforms make of some training rows. The vocabulary is fitted on these too (randomised
    SMILES have ring digits that canonical ones lack), and a transform that cannot run fails here, not in epoch 40."""
    distinct = []
    for number, stage in enumerate(refresh.stages):
        if (
            stage.transforms
            and stage.transforms not in distinct
            and refresh.stage(stage.epoch) is refresh.stages[number]
        ):
            distinct.append(stage.transforms)
    if not distinct:
        return []
    rows = take_rising(
        corpus.train, np.sort(generator(0, Purpose.FIT_SUBSET).permutation(len(corpus.train))[:_ROWS_TO_AUGMENT])
    )
    samples = [apply_transforms(transforms, rows, corpus, workers, 0) for transforms in distinct]
    for sample in samples if corpus.labels else []:
        Target.fit(corpus).truth(sample)  # refuses a label that the data does not have
    return samples


def fit_stages(refresh: Refresh, corpus: Corpus, encoding: Encoding) -> Refresh:
    for stage in refresh.stages:
        corpus.check_changes(stage.data)
    return replace(
        refresh, stages=[replace(each, padding=encoding.fit_padding(each.padding)) for each in refresh.stages]
    )
