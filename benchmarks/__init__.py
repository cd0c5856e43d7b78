"""The product against the scripts that it replaces. See docs/performance.md."""
