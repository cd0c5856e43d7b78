"""Corpora of any size, and mixtures of them.

text, tables   the settings; each opens to a Mixture
shards         a path, URL or hub id -> its files, by split
transport      a file -> its bytes, whatever the connection does
unpacking      compressed bytes -> plain ones
formats        bytes -> texts
survey         one bounded read at the start: held-out rows, rows to fit on, the size
text_corpus    surveys -> a Mixture's parts
passes         one pass over a source's training rows, from any place in it
mixture        passes -> windows, by quota
"""
