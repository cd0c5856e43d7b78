"""Text embeddings, learned from queries and their matches. See docs/embeddings.md."""
