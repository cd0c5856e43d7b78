"""Speech: clips and their transcripts, as columns of the one pipeline. See docs/speech.md."""
