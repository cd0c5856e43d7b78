"""A user's model whose extra loss reads weights outside their blocks, and does so in training only."""

from torch import nn


class Penalised(nn.Module):
    def __init__(self, vocab_size, num_outputs):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, num_outputs)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
        self.auxiliary = nn.Linear(8, 1)

    def forward(self, input_ids, attention_mask):
        values = (self.embedding(input_ids) * attention_mask[..., None]).sum(1)
        values = self.blocks[1](self.blocks[0](values))
        logits = self.head(values)
        if not self.training:
            return logits
        of_its_own = self.auxiliary(self.blocks[2](values)).square().mean()  # these layers never reach the logits
        return {"logits": logits, "extra_loss": of_its_own + self.blocks[0][0].weight.square().sum()}
