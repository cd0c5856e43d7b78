"""A Hydra user's own code: a callback, and a model that is put together from nested targets."""

import torch
from hydra.experimental.callback import Callback


class Diary(Callback):
    def __init__(self, file):
        self.file = file

    def note(self, text):
        with open(self.file, "a") as file:
            print(text, file=file)

    def on_run_start(self, config, **others):
        self.note("run_start")

    def on_run_end(self, config, **others):
        self.note("run_end")

    def on_multirun_start(self, config, **others):
        self.note("multirun_start")

    def on_multirun_end(self, config, **others):
        self.note("multirun_end")

    def on_job_start(self, config, **others):
        self.note(f"job_start:{config.seed}")

    def on_job_end(self, config, job_return, **others):
        self.note(f"job_end:{job_return.status.name}")


class Net(torch.nn.Module):
    def __init__(self, vocab_size: int, num_outputs: int, body: torch.nn.Module, make_head):
        super().__init__()
        self.embedding, self.body, self.head = torch.nn.Embedding(vocab_size, 4), body, make_head(num_outputs)

    def forward(self, input_ids):
        return self.head(self.body(self.embedding(input_ids).mean(1)))


def collect(*positional, **keywords):
    return positional, keywords


def keep(recipe: dict):
    return recipe
