"""One contract for every strategy, on seeded random lengths and settings."""

import itertools
import random

import numpy as np
import pytest
from support import TINY, inspect, prepare, refuse, table

from runner.data.items import Items, Tokens
from runner.data.padding import Bucketed, Fixed, Longest, Packed
from runner.data.padding.collate import collate
from runner.data.padding.steps import count_positions, padding_shares, plan_steps
from runner.data.padding.strategies import least_wasteful_boundaries

STRATEGIES = {
    "fixed": (Fixed, {}),
    "longest": (Longest, {}),
    "sorted": (Bucketed, {}),
    "sorted-wide": (Bucketed, {"pad_to": "max_length"}),
    "counted-buckets": (Bucketed, {"buckets": 3}),
    "listed-buckets": (Bucketed, {"buckets": [4, 9]}),
    "tight-buckets": (Bucketed, {"buckets": 2, "pad_to": "longest"}),
    "packed": (Packed, {}),
}


def random_case(name, seed):
    rng = random.Random(seed)
    strategy, settings = STRATEGIES[name]
    limit, fields = rng.randint(10, 40), 1 if strategy is Packed else rng.randint(1, 2)
    size = {"batch_size": rng.randint(1, 9)} if rng.random() < 0.5 else {"batch_tokens": rng.randint(100, 300)}
    padding = strategy(
        max_length=limit, side=rng.choice(["left", "right"]), truncate=rng.choice(["head", "tail", "both"]),
        multiple_of=rng.choice([1, 1, 8]), min_width=rng.choice([1, 1, 6]), **size, **settings,
    ).for_fields(dict.fromkeys("ab"[:fields]))  # fmt: skip
    shortest, longest = (1, limit) if strategy is Packed else (0, 60)
    count = rng.randint(1, 80)
    texts = {
        field: [[rng.randint(1, 999) for _ in range(rng.randint(shortest, longest))] for _ in range(count)]
        for field in "ab"[:fields]
    }
    columns = {
        field: Tokens.end_to_end(np.array(sum(rows, []), np.int32), [len(row) for row in rows], 0, (0, 0))
        for field, rows in texts.items()
    }
    return padding, texts, Items(columns, {}, None, np.arange(count))


def plainly_truncated(tokens, limit, keep):
    if len(tokens) <= limit:
        return tokens
    head = {"head": limit, "tail": 0, "both": (limit + 1) // 2}[keep]
    return tokens[:head] + tokens[len(tokens) - (limit - head) :]


def planned(padding, items, seed, batches_a_step=1):
    return plan_steps(padding, items.lengths, batches_a_step, np.random.default_rng(seed))


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_row_comes_once_whole_and_within_the_budget(name):
    for seed in range(60):
        padding, texts, items = random_case(name, seed)
        steps = planned(padding, items, seed, batches_a_step=1 + seed % 3)
        assert {len(step) for step in steps} == {1 + seed % 3}
        plans = [plan for step in steps for plan in step if plan.weight]
        seen, real, positions = [], 0, 0
        for batch in (collate(items, plan, padding) for plan in plans):
            seen += batch.rows.tolist()
            size = sum(field.values.size for field in batch.fields.values())
            assert size <= (padding.batch_tokens or size)
            positions += size
            for column, field in batch.fields.items():
                height, width = field.values.shape
                assert height <= (padding.batch_size or height)
                assert width % padding.multiple_of == 0 and width >= padding.min_width
                assert not field.values[~field.mask].any()
                inwards = field.mask if padding.side == "right" else field.mask[:, ::-1]
                assert (np.diff(inwards.astype(int)) <= 0).all()
                for place, row in enumerate(batch.rows):
                    own = (
                        field.values[field.segments == place]
                        if padding.packs
                        else field.values[place][field.mask[place]]
                    )
                    assert own.tolist() == plainly_truncated(texts[column][row], padding.max_length, padding.truncate)
                    real += len(own)
        assert sorted(seen) == list(range(len(items)))
        shares = padding_shares(count_positions(plans, items.lengths, padding))
        assert shares["padding/share"] == pytest.approx(1 - real / positions)
        cut = [any(len(rows[n]) > padding.max_length for rows in texts.values()) for n in range(len(items))]
        assert shares["padding/truncated_share"] == pytest.approx(np.mean(cut))


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_seed_alone_decides_the_batches(name):
    strategy, settings = STRATEGIES[name]
    padding = strategy(max_length=50, batch_size=8, **settings).for_fields({"a": None})
    lengths = np.random.default_rng(0).integers(1, 50, (400, 1))

    def batches(seed):
        steps = plan_steps(padding, lengths, 1, np.random.default_rng(seed))
        return [frozenset(step[0].items.tolist()) for step in steps]

    assert batches(1) == batches(1)
    assert len(set(batches(1)) & set(batches(2))) < len(batches(1)) / 4


def test_counted_boundaries_waste_as_little_as_a_full_search():
    def positions(lengths, boundaries):
        return sum(min(each for each in boundaries if each >= length) for length in lengths)

    for seed in range(20):
        lengths = np.random.default_rng(seed).geometric(0.2, 50)
        inner, count = sorted(set(lengths))[:-1], 1 + seed % 4
        least = min(positions(lengths, [*each, lengths.max()]) for each in itertools.combinations(inner, count - 1))
        assert positions(lengths, least_wasteful_boundaries(lengths, count)) == least


def test_widths_are_those_that_the_strategy_names():
    lengths = np.array([[2], [3], [7], [8], [11], [12]])

    def widths(strategy, **settings):
        padding = strategy(max_length=20, batch_size=2, **settings).for_fields({"a": None})
        return sorted(int(plan.widths[0]) for plan in padding.plan(lengths, np.random.default_rng(0)))

    assert widths(Fixed) == [20, 20, 20]
    assert widths(Bucketed) == [3, 8, 12]
    assert widths(Bucketed, buckets=[4, 9]) == [4, 9, 20]
    assert widths(Bucketed, buckets=[4, 9], pad_to="longest") == [3, 8, 12]
    assert widths(Bucketed, multiple_of=8) == [8, 8, 16]


def test_evaluation_can_be_padded_another_way_and_ignores_the_seed(reviews):
    def evaluation(*overrides):
        with prepare(*table(reviews), "padding.batch_size=4", "padding.max_length=40", *overrides) as prepared:
            batches = list(prepared.test.batches())
            assert prepared.pipeline.window(0, 0, None).steps[0][0].widths[0] < 40
        return [
            (each.rows.tolist(), each.fields["review"].values.shape[1], each.fields["review"].side) for each in batches
        ]

    assert evaluation("seed=1") == evaluation("seed=2")
    assert {each[1:] for each in evaluation("padding.eval=fixed", "padding.eval.side=left")} == {(40, "left")}


def test_a_token_budget_clears_the_default_batch_size(reviews):
    by_tokens = inspect(*table(reviews), "padding.batch_tokens=200", "padding.max_length=40")
    assert by_tokens["epoch/tokens"] / 200 <= by_tokens["epoch/steps"] < by_tokens["epoch/tokens"] / 140


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["padding.batch_size=8", "padding.batch_tokens=800"], "Give one of"),
        (["padding.batch_tokens=50"], "cannot hold one row"),
        (["padding=fixed", "padding.buckets=4"], "padding=bucketed only"),
        (["padding=fixed", "padding.max_length=null"], "needs a padding.max_length"),
        (["padding.buckets=[9,4]"], "must rise"),
        (["padding.buckets=[9,400]"], "goes past"),
        (["padding.max_length=10s"], "for audio"),
        (["padding.max_length=[4,5]"], "lists 2 limits"),
        (["padding=packed"], "for language models"),
    ],
)
def test_settings_that_cannot_apply_are_refused(reviews, tmp_path, settings, message):
    assert message in refuse(*table(reviews), *TINY, *settings, f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_bucketing_real_comments_wastes_little(real_data):
    shares = inspect("data=toxic", f"data.path={real_data / 'toxic'}")["strategies"]
    assert shares["bucketed"]["padding/share"] < 0.05
    assert 0.6 < shares["fixed"]["padding/share"] < 0.7
