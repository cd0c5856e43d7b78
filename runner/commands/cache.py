"""`python -m runner cache`: what the cache holds, and a way to clear it."""

import shutil

from runner.commands.flags import Flags
from runner.config.compose import compose
from runner.config.overrides import quote_overrides
from runner.data.cache import CLIPS, KINDS, Cache
from runner.errors import require


def main(arguments: list[str]) -> int:
    parser = Flags("cache", "Show the cache of tables, tokenizers and encoded text. All of it can be built again.")
    parser.add_argument("overrides", nargs="*", metavar="cache_dir=DIR")
    parser.add_argument("--clear", action="store_true", help="remove it")
    flags = parser.read(arguments)
    require(
        all(each.startswith("cache_dir=") for each in flags.overrides), "cache takes no override but cache_dir=DIR."
    )
    root = Cache(compose(quote_overrides(flags.overrides, sweep=False)).config["cache_dir"]).root
    print(root)
    for kind in KINDS:  # and nothing else that the folder may hold
        entries = [each.parent for each in (root / kind).glob("*/checksums.json")]
        megabytes = sum(file.stat().st_size for entry in entries for file in entry.iterdir()) / 1e6
        print(f"  {kind}: {len(entries)} entries, {megabytes:,.1f} MB{', removed' if flags.clear else ''}")
        for entry in entries if flags.clear else []:
            shutil.rmtree(entry)
    if clips := list((root / CLIPS).glob("??/*_*")):
        megabytes = sum(file.stat().st_size for file in clips) / 1e6
        print(f"  {CLIPS}: {len(clips)} files, {megabytes:,.1f} MB{', removed' if flags.clear else ''}")
        for file in clips if flags.clear else []:
            file.unlink()
    return 0
