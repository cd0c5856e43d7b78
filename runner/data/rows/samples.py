"""The built-in samples, which stand in for data that is out of reach."""

import csv
import itertools
import random
import shutil
from pathlib import Path

from runner.errors import import_extra

_CUES = {  # label: (share of the toxic comments that have it, cue words)
    "toxic": (1.0, "nonsense rubbish awful dreadful useless absurd"),
    "severe_toxic": (0.25, "appalling outrageous disgraceful"),
    "obscene": (0.5, "darn heck blasted drat"),
    "threat": (0.2, "beware doomed regret"),
    "insult": (0.5, "nitwit buffoon dunce ninny"),
    "identity_hate": (0.2, "martians goblins gnomes"),
}
_COMMON = (
    "the to , of and a you i is that it in for this not on be as have are your with article page if was or but do "
    "talk edit please about source can there thanks would like so just see been more section think some here should "
    "know why link change added removed discussion history reference image question help agree because"
)
_ROWS = {"train": 4000, "test": 800}

_SUBJECTS = "river village engine teacher garden library market station painter island council harbour"
_QUALITIES = "old quiet northern famous small busy ruined modern distant green royal narrow"
_VERBS = "faces supplies replaced follows protects joins overlooks inspired serves outlasted"
_TIMES = "in spring,every morning,after the war,for many years,at night,since 1900,on most days,in the end"
_DOCUMENTS = 1500


def write_comments(folder: Path) -> None:
    """Write a stand-in for Jigsaw's comments, in Kaggle's layout: mild, learnable, and with lengths like the real ones.

    Each label has a few harmless cue words. A comment with the label nearly always holds some, and others seldom do.
    """
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdklmnprstv" for vowel in "aeiou"]
    words = _COMMON.split() + ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(3000)]
    zipf = list(itertools.accumulate(1 / (rank + 3) for rank in range(len(words))))
    for split, count in _ROWS.items():
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["id", "comment_text", *_CUES])
            for number in range(count):
                length = min(1000, 2 + int(rng.lognormvariate(3.7, 1.0)))
                comment = rng.choices(words, cum_weights=zipf, k=length)
                toxic = rng.random() < 0.2
                flags = [int(toxic and rng.random() < share) for share, _ in _CUES.values()]
                for flag, (_, cues) in zip(flags, _CUES.values(), strict=True):
                    if rng.random() < (0.95 if flag else 0.01):
                        for cue in rng.choices(cues.split(), k=1 + length // 40):
                            comment.insert(rng.randrange(len(comment)), cue)
                table.writerow([f"synthetic-{split}-{number}", " ".join(comment).capitalize() + ".", *flags])


def write_molecules(folder: Path) -> None:
    """Write the 4,999 molecules of the National Cancer Institute's open set that RDKit ships."""
    shutil.copy(Path(import_extra("rdkit.RDConfig", "smiles").RDDataDir) / "NCI" / "first_5K.smi", folder)


def made_up_prose(source: str) -> list[bytes]:
    """Return documents for a stream. Each source's name gives it a vocabulary of its own."""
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
