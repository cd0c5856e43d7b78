"""The file formats, each of which reads rows into Arrow."""
