"""Each key of the config reference against a run: changing it shows. A refusal is no effect."""

import json
import shutil
import socket
import time
from unittest import mock

import numpy as np
import openpyxl
import pytest
import pytorch_lightning
import soundfile
import torch
from support import TESTS, read_csv, repeatable, run, slow_but
from tiny_checkpoints import write_sentence_encoder
from torch.utils.checkpoint import checkpoint

from docs import reference
from runner.config.compose import compose
from runner.config.loader import Loader
from runner.config.search_space import Halving
from runner.data.background import Workers
from runner.runs.folder import RunFolder

OF_A_DATA_SETS_FILE = {
    f"data.{key}" for key in ["name", "hub", "hub_files", "sample", "sample_name", "how_to_get", "origin"]
}

QUIET = "logger=none trainer=cpu trainer.max_epochs=2 data.limit=60"
TINY = f"{QUIET} model.hidden=8 model.embedding=8"
COLUMNS = "data=table data.path=../reviews.csv data.text=review data.target=mood padding.batch_size=16"
TABLE = f"{TINY} {COLUMNS} tokenizer=word"
BY_POSITION = f"{TABLE} data.text=1 data.target=3 data.task=multiclass"
TWO_WAYS = f"{BY_POSITION} data.path=../two_ways.csv data.text=0 data.target=1"
PRICES = f"{TABLE} data.target=price"
TEXT = f"{TINY} data=text data.path=../reviews.csv data.text=review tokenizer=word model=gru"
LINES = f"{TEXT} data.path=../lines.txt data.text=null"
MIX = f"{LINES} data.sources.more.path=../reviews.csv data.sources.more.text=review data.epoch_rows=70"
DOWN = f"{LINES} data.path=http://127.0.0.1:PORT/a.txt data.retries=1 data.retry_wait_s=0.01"
SPEECH = f"{TINY} data=audio data.path=../clips.tsv data.sample_rate=8000 data.mel_bins=8 model.layers=1"
BERT = f"{QUIET} {COLUMNS} model=pretrained model.name=../bert padding.max_length=16"
CHAT = f"{TINY} data=chat data.path=../chats.jsonl tokenizer=char generate.rows=0"
PAIRS = f"{TINY} data=seq2seq data.path=../reviews.csv data.text=title data.target=review generate.max_length=9"
WANDB = f"{TABLE} logger=wandb"
AUGMENT = f"{TABLE} refresh=augment refresh.workers=0"
FROM_RELEASE_1 = f"init_from={TESTS}/format_1/finished data.path={TESTS}/format_1/reviews.csv"
VECTORS = f"{TABLE} model.vectors=../vectors.txt"

# Settings that run, and for each key a change to them.
CHANGES = {
    TABLE: """seed=1 name=other cache_dir=elsewhere monitor.metric=val/loss monitor.mode=min checkpoint.every_n_steps=1
        checkpoint.every_n_minutes=0 data.path=../reviews.xlsx data.fallback=sample data.subset=a data.split=a
        data.revision=a data.text=title data.target=shop data.categorical=shop data.numeric=weight data.id=price
        data.group=price data.extra=title data.positive=happy data.row_weight=price data.label_separator=a
        data.task=multiclass data.labels=[sad,happy] data.class_weights={sad:3}
        data.val_size=0.3 data.test_size=0.3 data.split_seed=1 data.limit=50 data.epoch_rows=20 data.window_rows=20
        data.order_by=price data.window_scale=2 baseline.linear=false
        data.encoding=cp1252
        tokenizer.vocab_size=20 tokenizer.min_count=1 tokenizer.lowercase=false tokenizer.fit_fraction=0.2
        padding.max_length=5 padding.batch_size=8 padding.mask=false padding.min_width=40
        padding.multiple_of=16 padding.buckets=2 padding.pad_to=max_length refresh.transforms=[own_code.shout]
        refresh.batch_transforms=[runner.data.transforms.batches.mask_tokens]
        refresh.stages=[{epoch:1,padding:fixed}] model.embedding=4 model.hidden=4 model.layers=2 model.cell=gru
        model.bidirectional=false model.dropout=0 model.pooling=last model.head_hidden=4 model.vectors=../vectors.txt
        optim.optimizer=torch.optim.SGD optim.arguments={eps:0.1} optim.lr=0.1 optim.weight_decay=1 optim.warmup=0.5
        optim.groups={head:{lr:0}} optim.warmup_steps=3 optim.schedule=own_optim.halfway
        trainer.max_tokens=100 optim.decay=cosine trainer.max_epochs=1 trainer.max_steps=2 trainer.max_time=00:00:00:00
        trainer.accumulate_grad_batches=2 trainer.gradient_clip_val=0.001 trainer.check_val_every_n_epoch=2
        trainer.val_check_interval=1 trainer.log_every_n_steps=1 trainer.enable_progress_bar=false
        trainer.detect_anomaly=true trainer.profiler=simple trainer.accelerator=mps trainer.num_nodes=2
        trainer.precision=bf16-mixed trainer.deterministic=true trainer.compile=true
        checkpoint.keep=3 model.freeze=front loss.label_smoothing=0.3 loss.focal_gamma=2
        calibrate.temperature=true calibrate.thresholds=true
        optim.follow_max_time=false trainer.strategy=fsdp trainer.fast_dev_run=true trainer.overfit_batches=1""",
    f"{TABLE} trainer.max_epochs=auto data.epoch_rows=1000 trainer.max_steps=2": "trainer.auto_steps=9999",
    f"{TABLE} data.path=../accents.csv": "tokenizer.compose_accents=false",
    f"{TABLE} data.path=../accents.csv tokenizer=bpe tokenizer.compose_accents=false": "tokenizer.split=gpt2",
    f"{TABLE} trainer.accelerator=auto": "trainer.devices=0",
    f"{TABLE} optim.lr=0 trainer.max_epochs=3": "monitor.patience=1",
    f"{TABLE} trainer.gradient_clip_val=0.001": "trainer.gradient_clip_algorithm=value",
    f"{TABLE} data.path=../reviews.xlsx": "data.val_path=../reviews.csv data.test_path=../reviews.csv data.sheet=1",
    f"{TABLE} data.path={TESTS}/runs/release_1/labelled.parquet data.text=t data.target=y": "data.class_names=false",
    f"{TABLE} data.path=.. data.files={{train:[reviews.csv]}}": "data.files={train:[accents.csv]}",
    f"{TABLE} data.path=../flags.csv": "data.drop_blank=true data.exact_spelling=true",
    f"{TABLE} data.test_path=../accents.csv": "data.drop_copies=true",
    f"{TABLE} data.path=../copies.csv": "data.copies=exact data.exclude=../exclude.csv",
    f"{TABLE} data.path=../sets.csv": "data.split_column=null",
    f"{QUIET} {COLUMNS} {FROM_RELEASE_1} data.split_seed=1": "data.hold_out_seen=true",
    BY_POSITION: "data.header=false",
    f"{BY_POSITION} data.header=false": "data.skip_lines=3",
    f"{TWO_WAYS} data.separator=comma": "data.separator=semicolon",
    f"{PRICES} data.path=../thousands.tsv data.decimal=point": "data.decimal=comma",
    f"{TABLE} data.target=shop": "data.drop_labels=[a]",
    f"{TABLE} data.folds=3 data.fold=0": "data.folds=4 data.fold=1",
    f"{TABLE} data.path=../quoted.tsv": "data.quoting=false",
    f"{TABLE} padding.max_length=9 padding.mask=false": "padding.truncate=tail padding.side=left",
    f"{TABLE} padding.mask=false": "padding.eval=fixed",
    f"{TABLE} tokenizer=backoff": "model.ngram_heads=false tokenizer.ngrams=10",
    f"{TABLE} model=transformer": "model.heads=2",
    f"{TABLE} objective=rdrop": "objective.alpha=3",
    f"{TABLE} callbacks=ema": "callbacks.ema={decay:0.5}",
    f"{TABLE} data.text=null data.pair=[review,title]": "data.pair=[title,review]",
    f"{BERT} seed=0": """model.head=null model.lora={rank:2} model.dtype=bfloat16 model.gradient_checkpointing=true
        baseline.frozen=false""",
    f"{BERT} optim.lr=0": "monitor.min_rows=0",
    f"{BERT} model.name=../sentences": "model.class_means=false model.adversarial=0",
    f"{BERT} model.name=../sentences optim.lr=1e-4": "model.boost_top_layers=false",
    f"{QUIET} data=pairs data.path=../reviews.csv data.text=title data.target=review": "data.negative=shop",
    TABLE.removesuffix(" tokenizer=word").replace("=8", "=4"): f"init_from={TESTS}/format_1/finished",
    TABLE.replace(" padding.batch_size=16", ""): "padding.batch_tokens=200",
    f"{BERT} optim.lr=1e-4": "optim.boost_new_layers=false trainer.shortcuts=false",
    PRICES: "data.target_scale=log",
    VECTORS: "model.freeze_vectors=true",
    AUGMENT: "refresh.every_n_epochs=2 refresh.splits=[train,val] refresh.workers=1",
    TEXT: "samples.count=2 samples.max_length=2 samples.temperature=0.1 data.eval_rows=2 data.eval_mb=0.0001",
    f"{PAIRS} model=transformer trainer.max_epochs=0": """generate.beams=8 generate.max_length=1 generate.rows=2
        generate.metrics={ratio:own_metrics.length_ratio}""",
    LINES: "data.unit=paragraph data.sources={more:{path:../reviews.csv,text:title}}",
    CHAT: "data.roles={guest:user} data.stream=true data.hash_files=false data.shuffle_gb=0",
    f"{CHAT} data.stream=true": "data.split_by=trimmed",
    MIX: """data.weight=3 data.mix_by=tokens data.on_end=stop
        refresh.source_weights=runner.data.streams.weights.follow_validation_loss""",
    DOWN: "data.retries=0 data.retry_wait_s=0.5",
    SPEECH: """data.audio=other data.clips=louder data.duration=seconds data.sample_rate=4000 data.mel_bins=4
        data.normalize={case:upper} model.subsample=3""",
    f"{SPEECH} data.path=../one_missing.tsv": "data.max_unusable=0",
    BERT: """model.name=../wide_bert model.revision=a tokenizer.name=../cased_bert tokenizer.revision=a
        init_weights=random model.layerdrop=true model.adapter=true model.freeze_front=true model.mask_time_prob=0.5
        model.language=en model.task=translate""",
    WANDB: """logger.project=a logger.entity=a logger.group=a logger.tags=[a] logger.mode=online logger.dir=a
        logger.save_model=true logger.upload_text=true logger.connect_timeout_s=5 logger.upload_timeout_s=5""",
    f"{TABLE} data.val_size=0.3": "calibrate.precision=0.5",
    f"{TABLE} name=fork": "fork_from=../no_run",
    f"{TABLE} logger=csv": "logger.save_dir=a",
}
CASES = {change.partition("=")[0]: (base, change) for base, changes in CHANGES.items() for change in changes.split()}
# A small run on one CPU, with no hub, can only refuse these keys. Each has the test that shows its effect.
SHOWN_ELSEWHERE = {
    "data.fallback": "test_toxic::test_the_hub_then_the_sample_and_a_broken_download_is_an_error",
    "data.subset": "test_streams_http::test_a_hub_id_is_read_at_its_commit_with_the_token",
    "data.split": "test_locate::test_all_files_can_be_read_as_one_corpus",
    "data.hash_files": "test_source::test_an_edit_past_the_survey_changes_the_digest_unless_files_are_not_hashed",
    "data.shuffle_gb": "test_seen_rows::test_a_sorted_stream_is_sampled_and_shuffled_as_a_whole",
    "data.window_scale": "test_streams_shared::test_windows_keep_their_size_for_ordinary_steps_and_where_it_is_set",
    "data.max_unusable": "test_speech_data::test_bad_clips_are_counted_and_named_and_too_many_stop_the_run",
    "optim.follow_max_time": "test_release_1_data::test_a_pretrained_model_keeps_its_rates_whatever_the_clock_says",
    "trainer.accelerator": "test_devices::test_a_gpu_is_taken_with_no_flag_and_bf16_where_it_is_fast",
    "trainer.devices": "test_ranks::test_a_signal_to_one_rank_stops_all_a_dead_one_ends_the_job_and_resuming_is_exact",
    "trainer.num_nodes": "test_clusters::test_two_torchrun_nodes_finish_one_run",
    "fork_from": "test_fork::test_a_whole_command_forks_with_the_key",
    "init_weights": "test_meaning::test_a_language_model_keeps_its_architecture_under_another_task",
    "model.layerdrop": "test_meaning::test_dropout_leaves_layerdrop_alone_unless_it_is_asked_for",
    "model.adapter": "test_speech_pretrained::test_wav2vec2_berts_features_lengths_and_loss_are_its_own",
    "model.language": "test_generating::test_whisper_is_told_its_language_and_task_once",
    "model.task": "test_generating::test_whisper_is_told_its_language_and_task_once",
    "model.freeze_front": "test_speech_pretrained::test_a_new_vocabulary_gets_a_new_head_and_the_front_can_be_frozen",
}
# Of these, only the refusal is tested.
NO_EFFECT_SHOWN = {"data.revision", "model.revision", "tokenizer.revision", "model.mask_time_prob", "trainer.strategy"}


def test_the_reference_lists_every_key_and_each_has_a_case():
    settings = [setting for group in reference.settings_by_group().values() for setting in group]
    documented, keys = {".".join(setting.key.split(".")[:2]) for setting in settings}, set()
    for group, options in Loader().options().items():
        for option in options if group != "arm" else ():
            assert f"`{option}`" in reference.options_of(group)
            config = compose([f"{group}={option}"]).config
            for section in config.keys() - {"choice", "experiment", "format"}:
                keys |= (
                    {f"{section}.{key}" for key in config[section]} if isinstance(config[section], dict) else {section}
                )
    documented -= {f"search.{key}" for key in vars(Halving())}  # no run has them; test_search.py shows their effects
    assert {key for key in keys if not key.endswith("_target_")} == documented
    assert documented - OF_A_DATA_SETS_FILE == CASES.keys()


def write_bert(folder, hidden, lowercase):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *(f"w{n}" for n in range(40))]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}, do_lower_case=lowercase).save_pretrained(
        folder
    )
    sizes = {"hidden_size": hidden, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)


@pytest.fixture(scope="module")
def home(reviews, tmp_path_factory):
    home = tmp_path_factory.mktemp("keys")
    (home / "reviews.csv").write_text(reviews.read_text().replace("w1 ", "W1 ").replace("w2 ", "é2 "), "utf-8")
    header, *rows = reviews.read_text().splitlines()
    (home / "copies.csv").write_text("\n".join([header, *rows[:30], *(row.replace("w", "W") for row in rows[:30])]))
    (home / "sets.csv").write_text(
        "\n".join([f"{header},set", *(f"{row},{('test', 'train')[n % 2]}" for n, row in enumerate(rows))])
    )
    write_sentence_encoder(home / "sentences")
    (home / "exclude.csv").write_text("id\nn1\nn2\nn3\nn4\n")
    accents = reviews.read_text().replace("w1 ", "\u00e9 ").replace("w2 ", "e\u0301 ")
    (home / "accents.csv").write_text(accents, encoding="utf-8")
    rows, book = read_csv(reviews), openpyxl.Workbook()
    for row in [list(rows[0]), *(list(row.values()) for row in rows[:100])]:
        book.active.append(row)
    other_sheet = book.create_sheet()
    for row in [list(rows[0]), *(list(row.values()) for row in rows[40:])]:
        other_sheet.append(row)
    (home / "two_ways.csv").write_text(
        "a,b;c\n" + "".join(f"{row['review']},{row['mood']};{row['shop']}\n" for row in rows)
    )
    (home / "thousands.tsv").write_text(
        "review\tprice\n" + "".join(f"{row['review']}\t1,{n:03}\n" for n, row in enumerate(rows))
    )
    book.save(home / "reviews.xlsx")
    (home / "quoted.tsv").write_text("review\tmood\n" + "".join(f'"{row["review"]}"\t{row["mood"]}\n' for row in rows))
    flags = "".join(f"{row['review']},{row['mood'] == 'happy'}\n" for row in rows)
    (home / "flags.csv").write_text(f"review,mood\n{flags},True\n")
    (home / "lines.txt").write_text("".join(f"{row['title']} {n}\n{row['review']}\n\n" for n, row in enumerate(rows)))
    turns = [
        [{"role": "user" if n % 4 else "guest", "content": row["id"]}, {"role": "assistant", "content": row["mood"]}]
        for n, row in enumerate(rows)
    ]
    (home / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    (home / "vectors.txt").write_text("good" + " 1" * 8)
    for folder, loudness in (("clips", 0.1), ("louder", 0.5)):
        (home / folder).mkdir()
        for n in range(20):
            soundfile.write(home / folder / f"{n}.wav", loudness * np.sin(np.arange(1600) * (n + loudness) / 9), 8000)
    clips = "path\tother\tseconds\tsentence\n" + "".join(
        f"{n}.wav\t{19 - n}.wav\t0.25\t{'abc'[n % 3]}\n" for n in range(20)
    )
    (home / "clips.tsv").write_text(clips)
    (home / "one_missing.tsv").write_text(f"{clips}gone.wav\tgone.wav\t1\ta\n")
    for name, hidden, lowercase in (("bert", 8, True), ("wide_bert", 12, True), ("cased_bert", 8, False)):
        write_bert(home / name, hidden, lowercase)
    return home


@pytest.fixture(scope="module")
def observe(home):
    """All that a run shows: its files and messages, and what it asks of the libraries that act for it."""
    seen = {}

    def observe(settings):
        if settings in seen:
            return seen[settings]
        shutil.rmtree(place := home / "here", ignore_errors=True)
        place.mkdir()
        with (
            pytest.MonkeyPatch.context() as patch,
            mock.patch("wandb.init") as init,
            mock.patch("wandb.login", return_value=True),
            mock.patch("wandb.setup"),
            mock.patch("torch.save", wraps=torch.save) as save,
            mock.patch("transformers.modeling_utils.checkpoint", wraps=checkpoint) as recomputed,
            mock.patch("torch.compile", side_effect=lambda function, **options: function) as compiled,
            mock.patch.object(pytorch_lightning, "Trainer", wraps=pytorch_lightning.Trainer) as trainer,
            mock.patch("runner.training.experiment.Workers", wraps=Workers) as workers,
            mock.patch("runner.data.files.transport.time", wraps=time) as clock,
        ):
            patch.chdir(place)
            patch.setattr("runner.console._SECONDS_BETWEEN_LINES", 0)
            init.return_value.id = "a"
            init.return_value.dir, init.return_value.url = str(place / "wandb" / "run" / "files"), "a link"
            outcome = run(*settings.replace("PORT", str(port)).split(), "hydra.run.dir=run")
        torch.use_deterministic_algorithms(False)
        folder = RunFolder(place / "run")
        wandb = {
            key: each
            for call in init.call_args_list
            for key, each in call.kwargs.items()
            if key not in ("id", "config", "name")
        }
        timeouts = (
            [wandb.pop("settings").init_timeout, init.call_args.kwargs["settings"].finish_timeout] if wandb else []
        )
        asked = [
            {key: each for key, each in call.kwargs.items() if isinstance(each, bool | str)}
            for call in trainer.call_args_list
        ]
        seen[settings] = (
            outcome,
            {
                "results": repeatable(folder.results()) | {"named": folder.results().get("name") == "other"},
                "metrics": repeatable(folder.metrics()),
                "files": sorted(
                    str(each.relative_to(place)) for each in place.rglob("*") if len(each.parts) < len(place.parts) + 3
                ),
                "checkpoints": [file.exists() for file in folder.checkpoints],
                "tables": [each.read_text() for each in sorted(folder.path.glob("*.csv"))],
                "waits": round(sum(call.args[0] for call in clock.sleep.call_args_list), 1),
                "progress": "Training:" in outcome.err,
                "failure": outcome.err if outcome.code else None,
                "libraries": json.dumps(
                    [
                        wandb,
                        timeouts,
                        asked,
                        init.return_value.log_artifact.called,
                        init.return_value.write_logs.called,
                        save.call_count,
                        compiled.called,
                        recomputed.called,
                        str(workers.call_args),
                    ],
                    default=str,
                ),
            },
        )
        return seen[settings]

    with socket.socket() as closed:  # bound and not listening, so that it refuses every connection
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        yield observe


def test_a_run_that_changes_nothing_shows_nothing(observe):
    for base in (TABLE, WANDB):
        assert observe(base)[1] == observe(f"{base} seed=0")[1]


SHOWN_HERE = [key for key in CASES if key not in {*SHOWN_ELSEWHERE, *NO_EFFECT_SHOWN}]
# Each key takes a run, so the quick tier has one key of each section.
ONE_A_SECTION = {key.partition(".")[0]: key for key in reversed(SHOWN_HERE)}.values()


@pytest.mark.parametrize("key", slow_but(SHOWN_HERE, *ONE_A_SECTION))
def test_changing_a_key_shows_in_a_run_that_is_not_refused(observe, key):
    base, change = CASES[key]
    (before, as_it_was), (after, as_it_is) = observe(base), observe(f"{base} {change}")
    assert before.code == after.code == (1 if base == DOWN else 0), before.err + after.err
    assert as_it_is != as_it_was


@pytest.mark.parametrize("key", sorted({*SHOWN_ELSEWHERE, *NO_EFFECT_SHOWN}))
def test_a_key_that_cannot_apply_here_is_refused_by_name(observe, key):
    (after, _), name = observe(" ".join(CASES[key])), key.rpartition(".")[2]
    assert after.code == 2 and name in after.err.splitlines()[-1], after.err
    if key in SHOWN_ELSEWHERE:
        module, test = SHOWN_ELSEWHERE[key].split("::")
        assert name in next(TESTS.rglob(f"{module}.py")).read_text().partition(f"def {test}(")[2].partition("\ndef ")[0]
