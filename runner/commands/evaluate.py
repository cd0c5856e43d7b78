"""`python -m runner evaluate DIR FILE`: a trained model's scores on a labelled file."""

from runner.commands.flags import Flags, add_model_flags
from runner.config.overrides import quote_overrides
from runner.console import printable
from runner.errors import require
from runner.inference.evaluate import evaluate
from runner.inference.load import SavedModel
from runner.runs.folder import to_json
from runner.training.process import keep_freed_memory


def main(arguments: list[str]) -> int:
    parser = Flags("evaluate", "Score a trained model on a labelled file, as its run scored the test rows.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or its model/")
    parser.add_argument("file", metavar="FILE", help="a labelled file, or a data set's folder for its test split")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="how to read it: data.target=NAME ...")
    parser.add_argument("--json", action="store_true", help="print one flat object, with the keys of results.json")
    add_model_flags(parser)
    flags = parser.read(arguments)
    keep_freed_memory()
    for key in flags.keys:
        require(
            key.startswith(("data.", "padding.", "generate.")) and "=" in key,
            f"evaluate takes one FILE, and then data.*, padding.* and generate.* keys. Remove {key}.",
        )
    keys = quote_overrides(flags.keys, sweep=False)
    results = evaluate(SavedModel.read(flags.folder), flags.file, keys, flags.trust_code, flags.device)
    if flags.json:
        print(to_json(results, indent=2))
        return 0
    width = max(map(len, results))
    for key, value in results.items():
        shown = "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else value
        print(printable(f"{key:<{width}}  {shown}"))
    return 0
