_target_: runner.models.options.recurrent
cell: gru  # The kind of recurrent layer, `gru` or `lstm`.
embedding: ${suggested:embedding,128}  # The width of the embedding.
hidden: ${suggested:hidden,64}  # The width of each layer.
layers: ${suggested:layers,1}  # The number of layers.
# The dropout on the embedding and between layers. Before a single head there is half as much.
dropout: ${suggested:dropout,0.4}
bidirectional: null  # Read in both directions. By default all but language models do.
pooling: null  # One or more of `mean`, `max`, `last` and `scaled_sum`. An RNN's default is the first two.
# The width of a hidden layer in the head. By default it is 64 with categorical or numeric columns, else none.
head_hidden: null
# Add two heads that read n-grams directly. `auto` does so for classifiers with `tokenizer=backoff`.
ngram_heads: auto
vectors: null  # A GloVe or fastText text file to start the embedding from.
freeze_vectors: false  # Do not train that embedding.
subsample: ${suggested:subsample,null}  # For speech, how many 10 ms frames make one output frame. By default 2 do.
