"""Made-up prose for a first run without data. Each source's name gives it a vocabulary of its own."""

import random

_SUBJECTS = "river village engine teacher garden library market station painter island council harbour"
_QUALITIES = "old quiet northern famous small busy ruined modern distant green royal narrow"
_VERBS = "faces supplies replaced follows protects joins overlooks inspired serves outlasted"
_TIMES = "in spring,every morning,after the war,for many years,at night,since 1900,on most days,in the end"
_DOCUMENTS = 1500


def sample_texts(source: str) -> list[bytes]:
    chance = random.Random(source)

    def pick(words: list[str]) -> str:
        return words[int(chance.random() * len(words))]  # random() alone is the same in every Python

    nouns, qualities, verbs, times = (
        [pick(words) for _ in range(8)]
        for words in (_SUBJECTS.split(), _QUALITIES.split(), _VERBS.split(), _TIMES.split(","))
    )

    def sentence() -> str:
        return f"The {pick(qualities)} {pick(nouns)} {pick(verbs)} the {pick(qualities)} {pick(nouns)} {pick(times)}."

    return [" ".join(sentence() for _ in range(1 + int(chance.random() ** 2 * 8))).encode() for _ in range(_DOCUMENTS)]
