"""Moved to runner.tasks.settings."""

from runner.tasks.settings import ClassLoss as ClassLoss
