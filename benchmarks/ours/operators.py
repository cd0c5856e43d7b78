"""Where a pretrained model's step goes, by groups of torch's operators."""

import re
from collections import Counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.ours.training import train

# An operator counts for the first group that matches its name.
GROUPS = {
    "matrix products of the layers and the output": r"aten::(mm|addmm_?)$",
    "matrix products of attention": r"aten::(bmm|.*attention.*)$",
    "softmax": r"aten::(.*softmax.*|exp_|amax)$",
    "activation": r"aten::(gelu|silu|tanh|relu)",
    "layer norm": r"aten::.*layer_norm",
    "AdamW, clipping": r"aten::(_fused_|_foreach_|linalg_vector_norm)",
    "copying and filling": r"aten::(copy_|fill_|cat|index.*|embedding.*)$",
    "other arithmetic: dropout, residuals, sums": r"aten::",
    "outside the operators: Python, autograd, drawing masks": r"",
}


def profile(repeat: int, overrides: list[str], steps: int) -> dict[str, Any]:
    """Return the seconds of each group in a step. On a GPU they are its own, and leave out its waits for the host."""
    profiler, ended = torch.profiler.profile(), 0

    def after_step(*hook_arguments: Any) -> None:
        nonlocal ended
        ended += 1
        if ended == 1:
            profiler.start()

    with register_optimizer_step_post_hook(after_step):
        sample = train(repeat, overrides, steps)
    profiler.stop()
    *operators, rest = GROUPS
    seconds, on_gpu = Counter[str](), torch.cuda.is_initialized()
    for event in profiler.key_averages():
        if group := next((name for name in operators if re.match(GROUPS[name], event.key)), None):
            seconds[group] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    phases = {name: seconds[name] / 1e6 / steps for name in operators}
    return {**sample, "phases": phases | {rest: max(0, sample["seconds"] / steps - sum(phases.values()))}}
