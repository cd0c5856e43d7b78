"""The product as a contender, and the bare loop that does its arithmetic."""
