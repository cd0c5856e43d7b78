"""Where rows come from. Each source opens to a Corpus."""
