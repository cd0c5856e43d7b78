# @package data
# The keys of every table. See docs/tables.md.
_target_: runner.data.parsers.table.Table
name: table  # The data's name in results, and its folder under `$RUNNER_DATA`.
path: null  # A file, folder, zip, glob, URL or hub id.
val_path: null  # The validation files. By default they are found by their names under `path`.
test_path: null  # The test files, which are found in the same way.
files: null  # Which files under `path` are read, as `{train: [a.csv], test: [b.csv]}`. By default their names tell.
origin: null  # Set by the run, to `path`, `hub`, `python` or `sample`.
fallback: error  # `sample` lets a built-in sample stand in for data that is out of reach, and `error` stops.
subset: null  # A hub data set's configuration.
split: null  # Use only this split of a hub data set. For `data=text`, `all` reads every file as one corpus.
revision: null  # A hub data set's commit.

text: null  # The text columns. Column keys take a name, a position from 0, or a list.
pair: null  # Two text columns that the model reads as one input.
target: null  # The columns to predict.
categorical: null  # Input columns of categories. Values seen once or never in training share an embedding.
numeric: null  # Input columns of numbers. The model gets each value's rank, and whether it is missing.
extra: null  # Columns that only your transforms read.
id: null  # The column that identifies rows in predictions. By default it is `id`, or else the row's number.
group: null  # Rows with the same value in this column stay in one split. `near_duplicates` groups rows with nearly the same text.
row_weight: null  # A column that multiplies each row's training loss.
drop_blank: false  # Leave out the rows whose text is blank.
exact_spelling: false  # Tell `3.0` from `3` and `True` from `true` in groups and categories, for the split and the digest.

task: null  # The task's name or `_target_`. By default it is inferred from the target.
labels: null  # The classes and their order. By default they are sorted.
label_separator: null  # What separates several labels in one cell, such as `pipe` or `space`.
positive: null  # The positive one of two classes. By default it is the second.
drop_labels: []  # Leave out the rows with these targets.
class_weights: null  # Weights in the training loss, as `balanced` or `{label: weight}`.
target_scale: linear  # `log` learns log(1 + target). Results stay in the file's units.

val_size: null  # The share of rows held out where there is no validation split. By default it is 0.1.
test_size: null  # The same for the test split.
split_seed: 0  # Seeds the split.
split_column: auto  # The column that names each row's split. `auto` takes one that holds only split names, and null none.
order_by: null  # Hold out the latest rows, by this column of numbers or ISO dates.
folds: null  # The number of folds for cross-validation.
fold: null  # The fold that is the test split, from 0.
limit: null  # Use only this many rows. If the data comes with splits, the limit applies to each.
exclude: null  # A table whose column `id` lists rows to leave out of training. No held-out row is dropped, and no row moves.
copies: alike  # Inputs that differ only in case or spaces stay in one split. With `exact`, only equal ones do.
hold_out_seen: false  # Let the held-out splits have rows that the run under `init_from` trained on.
drop_copies: false  # Leave out training rows whose input the data's own validation or test rows repeat.
epoch_rows: null  # The rows in an epoch. By default it has all training rows.
window_rows: 100000  # How many rows are transformed and arranged into batches together.

header: null  # Whether the file has a header. This and the next six keys are normally detected.
separator: null  # `comma`, `tab`, `semicolon`, `pipe`, `space` or one character.
encoding: null  # A Python codec, such as `cp1251`.
quoting: null  # Whether quotes can enclose a cell.
decimal: null  # The decimal mark, `point` or `comma`.
sheet: null  # A workbook's sheet, by name or position.
skip_lines: null  # The number of lines above the header.
class_names: null  # `false` reads a `ClassLabel` column as its numbers, and not as their names.
