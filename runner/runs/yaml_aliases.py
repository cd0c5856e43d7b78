"""YAML aliases that refer to each other let a file of a few lines stand for billions of values."""

import math

import yaml

from runner.errors import require

MOST_VALUES = 10_000


def refuse_alias_nest(text: str, name: object) -> None:
    """Count the values that the aliases stand for, without making them. A syntax error is left to the reader."""
    if "&" not in text or "*" not in text:
        return
    counts: dict[int, float] = {}

    def count(node: yaml.Node | None) -> float:
        if id(node) not in counts:
            counts[id(node)] = math.inf  # if it is met again before it is counted, it contains itself
            children = node.value if isinstance(node, yaml.SequenceNode) else []
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in node.value for child in pair]
            counts[id(node)] = 1.0 + sum(map(count, children))
        return counts[id(node)]

    try:
        total = count(yaml.compose(text, yaml.SafeLoader))
    except yaml.YAMLError:
        return
    except RecursionError:
        total = math.inf
    require(
        total - len(counts) <= MOST_VALUES,
        f"{name}: its YAML aliases (*name) stand for more values than the limit of {MOST_VALUES:,}. Use fewer of them.",
    )
