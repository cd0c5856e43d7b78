"""`python -m runner cache`: what the cache holds, and a way to clear it."""

from runner.commands.flags import Flags
from runner.config.compose import compose
from runner.config.overrides import quote_overrides
from runner.console import printable
from runner.data.cache import CLIPS, HUB, KINDS, Cache
from runner.errors import require


def main(arguments: list[str]) -> int:
    parser = Flags("cache", "Show the cache of tables, tokenizers and encoded text. All of it can be built again.")
    parser.add_argument("overrides", nargs="*", metavar="cache_dir=DIR")
    parser.add_argument("--clear", action="store_true", help="remove it")
    flags = parser.read(arguments)
    require(
        all(word.startswith("cache_dir=") for word in flags.overrides), "cache takes no override but cache_dir=DIR."
    )
    cache = Cache(compose(quote_overrides(flags.overrides, sweep=False)).config["cache_dir"])
    print(printable(str(cache.root)))
    for kind in (*KINDS, CLIPS, HUB):
        entries = cache.stored(kind)
        megabytes = sum(file.stat().st_size for files in entries for file in files) / 1e6
        if flags.clear:
            cache.clear(kind)
        if entries or kind in KINDS:
            unit = "entries" if kind in KINDS else "files"
            print(f"  {kind}: {len(entries)} {unit}, {megabytes:,.1f} MB{', removed' if flags.clear else ''}")
    return 0
