# R-Drop: each batch is run twice, under other dropout, and the two outputs are drawn together.
_target_: runner.training.objectives.rdrop
alpha: 1.0  # The weight of the gap between the two outputs, beside the task's loss.
