"""What a user would write without the product. Nothing here imports `runner`."""
