"""Moved to runner.tasks.settings."""

from runner.tasks.settings import Generation as Generation
