"""trainer.strategy=fsdp: each rank holds one shard of the weights, the gradients and the optimizer's state."""
