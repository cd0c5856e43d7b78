"""`python -m runner evaluate DIR FILE`: a trained model's scores on a labelled file."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from runner.commands.flags import Flags, add_model_flags
from runner.config.compose import with_values
from runner.config.overrides import quote_overrides
from runner.console import notice, printable
from runner.errors import require
from runner.inference.evaluate import LabelledFile
from runner.inference.saved import SavedModel, load_predictor, refuse_foreign_code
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
            key.startswith(("data.", "generate.")) and "=" in key,
            f"evaluate takes one FILE, and then data.* and generate.* keys. Remove {key}.",
        )
    saved = SavedModel.read(flags.folder)
    given = with_values({}, quote_overrides(flags.keys, sweep=False))
    file = LabelledFile(saved, flags.file, given.get("data", {}))
    generate = {**(saved.config.get("generate") or {}), **given.get("generate", {})}
    if not flags.trust_code:
        refuse_foreign_code(saved.config, ("data",))
        if generate.get("metrics"):
            notice("generate.metrics names code from outside runner, so those scores are left out. Add --trust-code.")
    predictor = load_predictor(
        replace(saved, config=saved.config | {"generate": generate}), flags.trust_code, flags.device
    )
    encoding = predictor.task.encoding
    require(
        "generate" not in given or hasattr(predictor.task, "use_generation"),
        f"generate.* cannot apply: a {encoding.task} model decodes no answers. Remove it.",
    )
    with contextlib.closing(encoding.tokenizer), tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        results = predictor.test(file.read(encoding, Path(scratch)))
    if flags.json:
        print(to_json(results, indent=2))
        return 0
    width = max(map(len, results))
    for key, value in results.items():
        shown = "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else value
        print(printable(f"{key:<{width}}  {shown}"))
    return 0
