"""The target of a query: its match and its negatives, which are texts that the same model reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.batch import Batch, Padded
from runner.data.cache import Cache
from runner.data.corpus import NEGATIVES
from runner.data.fields.base import Field, Fitting
from runner.data.fields.target import TargetField
from runner.data.fields.text import TextField, tokenize
from runner.data.items import Items, Layout, Ragged, Target, Tokens, steps_within
from runner.data.padding import Padding
from runner.data.parsers.pairs import TEXT_LISTS, texts_in
from runner.data.rows.cells import Cells, is_blank
from runner.data.rows.target_reader import TargetKeys, Targets
from runner.data.split import as_plain_text, hash_rows
from runner.data.tokenizers.base import Tokenizer
from runner.errors import require
from runner.tasks.embedding.recipe import PLAIN, Recipe, read_recipe, write_recipe

_BUILT_IN_WIDTH = 128


@dataclass
class PromptedText(TextField):
    """A text as a checkpoint wants it. If its pooling leaves out the prompt, the extra `in_prompt` marks its steps."""

    prompt: str = ""
    lowercase: bool = False
    pools_prompt: bool = True

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens:
        frame = self.tokenizer.frame()
        tokens = tokenize(self.tokenizer, self._prompted(rows[self.name]), frame, cache)
        if self.prompt and not self.pools_prompt:
            alone = tokenize(self.tokenizer, self._prompted(pa.chunked_array([[""]])), (frame[0], []), None)
            tokens.extras["in_prompt"] = steps_within(tokens.lengths) < alone.lengths[0]
        return tokens

    def _prompted(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        prompt, nothing = (pa.scalar(text, pa.large_string()) for text in (self.prompt, ""))
        texts = pc.binary_join_element_wise(prompt, texts.cast(pa.large_string()), nothing)
        return pc.utf8_lower(texts) if self.lowercase else texts

    def export_settings(self) -> dict[str, Any]:
        require(
            self.pools_prompt and not self.lowercase,
            "This model cannot be exported to ONNX: its checkpoint sets do_lower_case, or leaves its prompt out of the "
            "pooling. Export it without --format.",
        )
        return super().export_settings() | {"prompt": self.prompt}

    def check_padding(self, padding: Padding) -> None:
        super().check_padding(padding)
        require(
            not self.prompt or padding.truncate == "head",
            f"padding.truncate={padding.truncate} could cut off the checkpoint's prompt. Use padding.truncate=head.",
        )


@dataclass
class Candidates(Target):
    """Each item's match, and then its negatives. A key is the hash of a text.

    In a batch, the target's values are the keys of the query and of these, as [items, texts]. Its extras are the `ids`
    and the `real` steps of each distinct candidate, each item's `places` among those, and its query's `right` keys.
    """

    tokens: Tokens  # of all candidates
    keys: np.ndarray  # int64, of the same
    places: np.ndarray  # [items, 1 + negatives] among those, or -1
    queries: np.ndarray  # int64 [items], their keys
    right: Tokens | None = None  # for each item, the keys of all matches that its query has in the window

    def take(self, places: np.ndarray) -> Self:
        right = None if self.right is None else self.right.take(places)
        return replace(self, places=self.places[places], queries=self.queries[places], right=right)

    def pad(self, batch: Batch, sequences: Mapping[str, Ragged], layouts: list[Layout]) -> None:
        assert self.right is not None
        places = self.places[:, (self.places >= 0).any(axis=0)]
        is_real = np.pad(places >= 0, ((0, 0), (1, 0)), constant_values=True)
        places = np.where(places < 0, places[:, :1], places)
        _, first, distinct = np.unique(self.keys[places].ravel(), return_index=True, return_inverse=True)
        tokens, layout = self.tokens.take(places.ravel()[first]), layouts[0]
        longest = np.minimum(tokens.lengths, layout.limit).max(keepdims=True)
        texts = tokens.pad(replace(layout, width=int(layout.rounded(longest)[0])))
        steps = np.minimum(np.arange(self.right.lengths.max()), self.right.lengths[:, None] - 1)  # repeat the last
        extras = {"ids": texts.values, "real": texts.mask, "places": distinct.reshape(places.shape)}
        extras |= {"right": self.right.values[self.right.starts[:, None] + steps], **texts.extras}
        batch.target = Padded(np.column_stack([self.queries, self.keys[places]]), is_real, extras=extras)


@dataclass
class MatchField(TargetField):
    query: str
    width: int  # of a vector
    recipe: Recipe

    uses_tokenizer: ClassVar[bool] = True
    takes_keys = ()
    takes_inputs = ("text",)

    @classmethod
    def check(cls, keys: TargetKeys, columns: Mapping[str, Sequence[Any]]) -> None:
        super().check(keys, columns)
        require(
            len(columns["text"]) <= 1 and len(columns["target"]) <= 1,
            "An embedding task takes one column under data.text, the query, and one under data.target, its match.",
        )

    @classmethod
    def expand(cls, cells: Cells) -> Cells:
        (name,) = cells.names("data.target")
        return cells.spread(name, texts_in) if cells.holds_lists(name) else cells

    @classmethod
    def read(cls, cells: Cells, keys: TargetKeys) -> Targets:
        (name,) = cells.names("data.target")
        values = {name: cells.scratch.map(as_plain_text, cells.table[name])}
        return Targets(str(keys.task), (), values, {"no_match": is_blank(cells.table.select([name]))})

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        own = cls.fit(list(fitting.corpus.columns.target), fitting)
        return [own._reader(own.recipe["query_prompt"])]

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        needs, earlier = fitting.needs, fitting.earlier and fitting.earlier.target
        width, recipe = _BUILT_IN_WIDTH, PLAIN
        if needs.pretrained:
            width = needs.config().get_text_config().hidden_size
            # A network that an earlier run has trained for another task is no longer the checkpoint.
            recipe = earlier.recipe if isinstance(earlier, cls) else PLAIN if needs.saved_config else read_recipe(needs)
        return cls(columns, [], fitting.corpus.columns.text[0], width * len(recipe["pooling"]), recipe)

    def _reader(self, prompt: str) -> TextField:
        settings = prompt, self.recipe["lowercase"], self.recipe["pools_prompt"]
        return PromptedText([self.query], *settings) if any(settings[:2]) else TextField([self.query])

    def attach(self, tokenizer: Tokenizer) -> None:
        super().attach(tokenizer)
        self._matches = self._reader(self.recipe["match_prompt"])
        self._matches.attach(tokenizer)

    def inputs_for_matches(self) -> list[Field]:
        return [self._matches]

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [rows[self.columns[0]], pc.list_flatten(_negatives(rows))]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Candidates | None:
        if not self.is_labelled(rows):
            return None
        texts = pa.chunked_array([chunk for own in self.texts(rows) for chunk in own.chunks], pa.large_string())
        counts = pc.list_value_length(_negatives(rows)).fill_null(0).to_numpy()
        places = np.full((len(rows), 1 + counts.max(initial=0)), -1)
        places[:, 0] = np.arange(len(rows))
        places[np.repeat(places[:, 0], counts), 1 + steps_within(counts)] = np.arange(len(rows), len(texts))
        tokens = self._matches.precompute(pa.table({self.query: texts}), cache)
        return Candidates(tokens, _keys(texts), places, _keys(rows[self.query]))

    def encode(self, rows: pa.Table, precomputed: Candidates | None, items: Items) -> None:
        if precomputed is not None:
            queries, matches = precomputed.queries, precomputed.keys[precomputed.places[:, 0]]
            pairs = np.unique(np.column_stack([queries, matches]), axis=0)
            starts, ends = (np.searchsorted(pairs[:, 0], queries, side) for side in ("left", "right"))
            items.target = replace(precomputed, right=Tokens(pairs[:, 1], starts, ends - starts))

    def check_padding(self, padding: Padding) -> None:
        super().check_padding(padding)
        self._matches.check_padding(padding)
        require(
            padding.batch_tokens is None,
            "padding.batch_tokens cannot apply: a batch's rows are each other's negatives. Set padding.batch_size.",
        )

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Count what the limit cuts off the matches. Held-out rows are ranked without their negatives."""
        if not isinstance(target := items.target, Candidates):
            return items
        lost = np.maximum(target.tokens.lengths[target.places[:, 0]] - padding.limits[0], 0)
        return replace(items, lost=lost, target=replace(target, places=target.places[:, :1]) if held_out else target)

    def run(self, model: Callable[[Batch], Any], batch: Batch) -> Any:
        """Return vectors of [items, texts, width]. Any model that maps a text to a vector reads both sides."""
        import torch

        from runner.models.base import ModelOutput

        def vectors(of: Batch) -> Any:
            output = model(replace(of, target=None))
            return output if isinstance(output, ModelOutput) else ModelOutput(output)

        queries = vectors(batch)
        if batch.target is None:
            return queries
        extras = dict(batch.target.extras)
        ids, real, places, _ = map(extras.pop, ("ids", "real", "places", "right"))
        texts, rows = (
            Padded(ids, real, side=batch.fields[self.query].side, extras=extras),
            torch.arange(len(ids), device=ids.device),
        )
        others = vectors(Batch({self.query: texts}, {}, None, rows, batch.weights[:1].expand(len(ids)), batch.masked))
        extra_loss = None if queries.extra_loss is None else (queries.extra_loss + others.extra_loss) / 2
        # The gradient of index_select is summed in a fixed order, and that of indexing is not.
        candidates = others.logits.index_select(0, places.flatten()).unflatten(0, places.shape)
        return ModelOutput(torch.cat([queries.logits[:, None], candidates], dim=1), (), extra_loss)

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        if not isinstance(target := batch.target, Padded):
            return {}
        ids, real = (target.extras[name][target.extras["places"]] for name in ("ids", "real"))
        return {"match_input_ids": ids, "match_attention_mask": real.long(), "match_mask": target.mask[:, 1:]}

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return rows.select(self.columns).to_pydict() if self.is_labelled(rows) else {}

    def model_sizes(self) -> dict[str, Any]:
        return {"recipe": self.recipe}

    def write_export(self, folder: Path, model: Any, max_length: int) -> None:
        write_recipe(self.recipe | {"pooling": model.pooling}, folder, model.width, max_length)


def _negatives(rows: pa.Table) -> pa.ChunkedArray:
    return rows[NEGATIVES] if NEGATIVES in rows.column_names else pa.chunked_array([pa.nulls(len(rows), TEXT_LISTS)])


def _keys(texts: pa.ChunkedArray) -> np.ndarray:
    return hash_rows([texts], 0).view(np.int64) if len(texts) else np.zeros(0, np.int64)
