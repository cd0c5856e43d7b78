"""Handing a trained model on: a folder that `transformers` or `peft` loads with no code of ours."""
