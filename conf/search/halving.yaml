# With -m: draw trials from the swept ranges and choices, and stop the poor ones early. See docs/sweeps.md.

trials: null  # How many settings to try. `null` is 27, or with `max_minutes` as many as there is time for.
max_minutes: null  # Fit the trials into this time. The confirming runs come on top.
cuts: 2  # How often trials are stopped. With 2 that is at 1/9 and 1/3 of their run, and with 0 all run in full.
reduction: 3  # At each cut, one trial in this many goes on, for this many times as long.
finalists: 2  # How many of the best finished trials are run again.
confirm_seeds: 3  # On how many new seeds they run, beside the starting config. 0 leaves that out.
