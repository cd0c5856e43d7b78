"""Tagged sentences that a tiny model can learn."""

import random

FILLER = ["to", "from", "go", "we", "the", "#", "and", "!"]
NAMES = {"PER": [["Ann"], ["Bob", "Lee"]], "LOC": [["Oslo"], ["New", "York", "City"]]}


def sentences(count=80):
    rng, made = random.Random(0), []
    for _ in range(count):
        pairs = [(rng.choice(FILLER), "O") for _ in range(rng.randint(1, 3))]
        for kind in rng.choices(list(NAMES), k=2):
            pairs += [(word, f"{'I' if place else 'B'}-{kind}") for place, word in enumerate(rng.choice(NAMES[kind]))]
            pairs.append((rng.choice(FILLER), "O"))
        made.append([list(column) for column in zip(*pairs, strict=True)])
    return made


def conll(rows, line="{}\t{}\n", end="\n"):
    return "".join("".join(map(line.format, words, tags)) + end for words, tags in rows)


def write_conll(path, rows=None):
    path.write_text(conll(rows or sentences()))
    return path
