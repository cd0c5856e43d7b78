"""Writes docs/config.md from the comments in conf/. Run it with `make docs`.

A key's meaning is the comment at the end of its line, or else the comment lines directly above it. A key that several
options of a group have needs only one comment, and the first in the order of `files_of` is used.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import yaml

CONF = Path(__file__).parents[1] / "conf"
PAGE = Path(__file__).with_name("config.md")
# The groups in the page's order, each with the options that come first because the others share their keys.
GROUPS = {
    "data": ["_table", "toxic", "text", "audio"],
    "tokenizer": ["word"],
    "padding": ["_shared"],
    "refresh": ["never"],
    "model": ["gru"],
    "objective": [],
    "optim": ["adamw"],
    "trainer": ["default"],
    "logger": ["wandb"],
    "callbacks": [],
    "search": [],
}
NOT_SETTINGS = {"defaults", "_target_", "suggested", "requires", "presets", "hydra"}
INTRODUCTION = """\
# Config reference

<!-- `make docs` writes this page from the comments in conf/. -->

`GROUP=OPTION` picks a file of `conf/`, and `KEY=VALUE` sets a key. A key that is unknown or cannot apply is refused.
Defaults are in brackets, and those marked † depend on the options that you pick. `--cfg` prints the values in force:

```sh
python -m runner --cfg data=toxic padding=fixed optim.lr=0.01
```
"""


@dataclass
class Setting:
    """A key as one file of conf/ has it."""

    key: str
    value: str
    meaning: str
    file: Path


def files_of(folder: Path) -> list[Path]:
    first = [folder / f"{option}.yaml" for option in GROUPS[folder.name]]
    return first + sorted(set(folder.glob("*.yaml")) - set(first))


def read_settings(file: Path, prefix: str) -> Iterator[Setting]:
    text = file.read_text("utf-8")
    lines = text.splitlines()

    def walk(mapping: yaml.MappingNode, prefix: str) -> Iterator[Setting]:
        for name, value in mapping.value:
            if name.value in NOT_SETTINGS:
                continue
            # The entries of `sources` are named by the user, so they are not keys.
            if isinstance(value, yaml.MappingNode) and not value.flow_style and name.value != "sources":
                yield from walk(value, f"{prefix}{name.value}.")
            else:
                written = " ".join(text[value.start_mark.index : value.end_mark.index].split())
                yield Setting(prefix + name.value, written, comment_of(lines, name.start_mark.line), file)

    return walk(yaml.compose(text), "" if text.startswith("# @package _global_") else prefix)


def comment_of(lines: list[str], number: int) -> str:
    if beside := lines[number].partition("  # ")[2]:
        return beside
    above = list(takewhile(lambda line: line.lstrip().startswith("# "), reversed(lines[:number])))
    if len(above) == number:  # a comment at the top is about the whole file
        return ""
    return " ".join(line.lstrip().removeprefix("# ") for line in reversed(above))


def settings_by_group(conf: Path = CONF) -> dict[str, list[Setting]]:
    found = {"General": list(read_settings(conf / "runner.yaml", ""))}
    for group in GROUPS:
        found[group] = [setting for file in files_of(conf / group) for setting in read_settings(file, f"{group}.")]
    return found


def explained(settings: list[Setting]) -> list[Setting]:
    """Return each key once, from the first file that explains it. A key that no file explains is an error."""
    first: dict[str, Setting] = {}
    for setting in settings:
        if setting.meaning:
            first.setdefault(setting.key, setting)
    if missing := [f"{setting.key} in {setting.file.name}" for setting in settings if setting.key not in first]:
        raise ValueError(f"Add a comment that says what these keys mean: {', '.join(missing)}.")
    return list(first.values())


def default_of(setting: Setting, settings: list[Setting]) -> str:
    if variable := re.fullmatch(r"\$\{oc\.env:(\w+),'?(.*?)'?\}", setting.value):
        return f"`${variable[1]}` or `{variable[2]}`"
    if other_key := re.fullmatch(r"\$\{oc\.select:([\w.]+),null\}", setting.value):
        return f"as `{other_key[1]}`"
    if suggested := re.fullmatch(r"\$\{suggested:\w+,(.*)\}", setting.value):
        return f"`{suggested[1]}`†"
    if len(setting.value) > 30:  # a sentence, or a name that belongs to one data set
        return "†"
    varies = any(other.key == setting.key and other.value != setting.value for other in settings)
    return f"`{setting.value}`{'†' if varies else ''}"


def options_of(group: str) -> str:
    names = sorted(file.stem for file in (CONF / group).glob("[!_]*.yaml"))
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    parts = [
        INTRODUCTION,
        f"`experiment` sets several groups at once ({options_of('experiment')}), and `cluster` says where a sweep runs"
        f" ({options_of('cluster')}).\n",
    ]
    for group, settings in settings_by_group().items():
        parts.append(f"## {group}\n")
        if group in GROUPS:
            parts.append(f"Options: {options_of(group)}.\n")
        entries: dict[str, list[str]] = {}
        for setting in explained(settings):
            entry = f"- **`{setting.key}`** ({default_of(setting, settings)}): {setting.meaning}\n"
            entries.setdefault(setting.file.stem, []).append(entry)
        for position, (option, lines) in enumerate(entries.items()):
            if position:
                parts.append(f"More keys, as in `{group}={option}`:\n")
            parts.append("".join(lines))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
