"""Lightning's loop: the module, the callback, the checkpoints and the optimizer."""
