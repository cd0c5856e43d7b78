"""What is learned: loss, metrics and decoding."""
