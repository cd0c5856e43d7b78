"""Which items share a batch (the plan), and how wide it is (the pad). See docs/padding.md."""

from runner.data.padding.base import BatchPlan, Padding
from runner.data.padding.packed import Packed
from runner.data.padding.strategies import Bucketed, Fixed, Longest

__all__ = ["BatchPlan", "Bucketed", "Fixed", "Longest", "Packed", "Padding"]
