"""A run's life, from a composed config to its results: starting, resuming, sweeps and their processes.

Nothing here reads the command line or prints a result. `runner.commands` does both.
"""
