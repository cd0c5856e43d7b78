"""A Hydra sweeper plugin, as a user would write one: it takes three steps through each interval or choice."""

from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

ConfigStore.instance().store("steps", {"_target_": f"{__name__}.Steps", "direction": "minimize"}, "hydra/sweeper")


def at_step(override, step):
    if override.is_interval_sweep():
        ends = override.value()
        return f"{override.get_key_element()}={ends.start + step * (ends.end - ends.start) / 2}"
    if override.is_sweep_override():
        return f"{override.get_key_element()}={list(override.sweep_string_iterator())[step]}"
    return override.input_line


class Steps(Sweeper):
    def __init__(self, direction):
        self.pick = {"minimize": min, "maximize": max}[direction]

    def setup(self, *, hydra_context, task_function, config):
        self.config = config
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments):
        overrides, scores = OverridesParser.create().parse_overrides(arguments), {}
        for step in range(3):
            (ended,) = self.launcher.launch([[at_step(each, step) for each in overrides]], initial_job_idx=step)
            if ended.return_value is not None:
                scores[ended.cfg.optim.lr] = ended.return_value
        best = self.pick(scores, key=scores.get)
        found = yaml.safe_dump({"best_lr": best, "best_value": scores[best]})
        Path(self.config.hydra.sweep.dir, "optimization_results.yaml").write_text(found)
