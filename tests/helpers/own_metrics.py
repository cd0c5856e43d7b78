"""Metrics of written texts, as a user would write them."""


def length_ratio(outputs, references):
    return sum(map(len, outputs)) / sum(len(own[0]) for own in references)


def most_references(outputs, references):
    return max(map(len, references))


most_references.direction = "max"


def no_references(outputs):
    return 0
