"""The keys under `model.lora`. They are checked before torch is imported."""

from dataclasses import dataclass
from typing import Annotated

from runner.errors import Between, Count, require


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: Count | None = None  # None: no LoRA
    alpha: Annotated[float, Between(0.001)] | None = None  # None: twice the rank
    dropout: Annotated[float, Between(0, 0.99)] = 0.0
    targets: list[str] | None = None  # None: the linear layers and experts of the blocks

    def __post_init__(self) -> None:
        for key in ("alpha", "dropout", "targets"):
            require(self.rank or not getattr(self, key), f"model.lora.{key} cannot apply without a model.lora.rank.")
