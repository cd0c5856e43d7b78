_target_: runner.models.options.recurrent
cell: gru
embedding: ${suggested:embedding,128}
hidden: ${suggested:hidden,64}
layers: ${suggested:layers,1}
dropout: ${suggested:dropout,0.4}  # on the embedding and between layers; half of it before the head
bidirectional: null  # null: yes, unless it is a language model
pooling: null  # of mean, max and last; null: mean and max
head_hidden: null  # a hidden layer in the head; null: 64 with categorical or numeric columns, else none
vectors: null  # a GloVe or fastText text file
freeze_vectors: false
subsample: ${suggested:subsample,null}  # speech: frames of 10 ms to a step; null: 2
