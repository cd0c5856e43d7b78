"""Moved to runner.tasks.writing."""

from runner.tasks.writing import group_inputs as group_inputs
