"""Transforms of tagged sentences. Workers import this module, so it stays free of slow imports."""


def drop_a_word(row, rng):
    return {"tokens": row["tokens"][1:]}


def drop_a_word_and_its_tag(row, rng):
    return {"tokens": row["tokens"][1:], "tags": row["tags"][1:]}
