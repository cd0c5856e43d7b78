"""Compose, check and build: the only code that knows Hydra and OmegaConf."""
