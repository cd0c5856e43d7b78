
import torch
def mark(row, rng, epoch=0):
    return row | {"t": row["t"] + " bad" * epoch}
def groups(parameters, lr, weight_decay):
    p = list(parameters)
    return torch.optim.AdamW([{"params": p[:1], "lr": lr * 9}, {"params": p[1:]}], lr=lr, weight_decay=weight_decay)
