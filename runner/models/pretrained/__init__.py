"""Models that wrap a `transformers` network. `base.py` loads, saves and exports every one of them."""
