"""Objectives as a user would write them."""

from dataclasses import replace

import torch
from torch.nn import functional


def plain(forward, task_loss, batch):
    return {"task": task_loss(forward(batch), batch)}


def nothing(forward, task_loss, batch):
    return 0 * task_loss(forward(batch), batch)


def by_hand(forward, batch):
    return {"entropy": functional.cross_entropy(forward(batch), batch.target, reduction="none")}


def next_tokens_by_hand(forward, batch):
    return {"entropy": functional.cross_entropy(forward(batch).mT, batch.target.values, reduction="none")}


def other_targets(forward, task_loss, batch):
    zeros = replace(batch.target, values=torch.zeros_like(batch.target.values))
    return task_loss(forward(batch), replace(batch, target=zeros))


def shuffled(forward, task_loss, batch):
    """It draws the order of the rows before the forward pass, and their weights after it."""
    order = torch.randperm(len(batch.rows))
    other = batch.map(lambda tensor: tensor[order])
    return task_loss(forward(other), other) * (1 + 1e-7 * torch.rand(len(order)))


def penalised(forward, task_loss, batch, model):
    penalty = sum(weight.square().sum() for weight in model.parameters()) / 2
    return {"task": task_loss(forward(batch), batch), "penalty": penalty}


def clocked(forward, task_loss, batch, progress, epoch):
    logits, ones = forward(batch), torch.ones(len(batch.rows))
    size = logits.square().mean(-1) * torch.rand(())
    return {"task": task_loss(logits, batch), "size": progress * size, "done": progress * ones, "epoch": epoch * ones}


def smaller(forward, task_loss, batch):
    logits = forward(batch)
    return {"task": task_loss(logits, batch), "size": logits.square().mean(-1), "one": torch.ones(len(batch.rows))}


def faulty(forward, task_loss, batch, fault: str):
    logits = forward(batch)
    loss = task_loss(logits, batch)
    return {"shape": {"wide": logits}, "name": {"lr": loss}, "detached": loss.detach(), "mean": loss.mean()}[fault]
