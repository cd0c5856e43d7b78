# @package data
# The keys of every table. See docs/tables.md.
_target_: runner.data.sources.table.Table
name: table
path: null  # a file, a folder, a zip, a glob, a URL or a hub id
val_path: null  # the held-out files, whatever they are called; null: told by the names at path
test_path: null
origin: null  # settled at launch: path, hub, python or sample
fallback: error
subset: null  # these three are for a hub data set
split: null
revision: null

text: null  # each takes a name, a position or a list
pair: null  # two columns of text that are read as one input
target: null
categorical: null
numeric: null
extra: null  # read for your transforms only
id: null  # null: a column called id, else the row's number
group: null  # rows that are equal in it stay in one split
row_weight: null  # a column that each row's training loss is multiplied by

task: null  # null: inferred
labels: null  # the classes and their order; the second of two is the positive one
label_separator: null  # what stands between several labels in one cell, such as | or space
positive: null  # the positive one of two classes; null: the second
drop_labels: []  # values that mean "not labelled"
class_weights: null  # balanced, or {label: weight}
target_scale: linear  # or log

val_size: null  # 0.1 each, where the data has no such split
test_size: null
split_seed: 0
order_by: null  # a column of numbers or ISO dates: the latest rows are held out
folds: null
fold: null
limit: null
epoch_rows: null
window_rows: 100000

header: null  # how to read the file; null: worked out. See docs/files.md.
separator: null
encoding: null
quoting: null
decimal: null
sheet: null
skip_lines: null
