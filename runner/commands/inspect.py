"""`python -m runner inspect`: what the model would be fed in an epoch, made by the pipeline that training uses."""

from runner.commands.flags import Flags, add_config_flags, count
from runner.commands.inspect_view import show
from runner.config.compose import compose
from runner.config.overrides import quote_overrides, refuse_lost_repeats
from runner.config.search_path import Root
from runner.config.secrets import refuse_secret_arguments, refuse_secrets
from runner.launch.open_data import OpenData
from runner.launch.preview import preview
from runner.launch.spec import RunSpec
from runner.runs.folder import to_json
from runner.training.experiment import Prepared


def main(arguments: list[str]) -> int:
    parser = Flags("inspect", "Show what the model would be fed, without training.")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_argument("--epoch", type=count, default=0, metavar="N", help="counted from 0")
    parser.add_argument("--rows", type=count, default=5, metavar="K", help="how many rows and items to show")
    add_config_flags(parser)
    flags = parser.read(arguments)
    refuse_secret_arguments(flags.overrides)
    refuse_lost_repeats(flags.overrides)
    root = Root.of(flags.config_name, flags.config_path, flags.config_dir)
    composed = compose(quote_overrides(flags.overrides, sweep=False), root=root)
    refuse_secrets(composed.config)
    spec, corpus = OpenData().open(RunSpec.build(composed))
    if epochs := spec.experiment.epochs(corpus):
        spec.experiment.refresh.within(max(epochs, flags.epoch + 1))
    with Prepared(spec.experiment, corpus) as prepared:
        facts, survey = preview(prepared, flags.epoch, flags.rows)
        if flags.json:
            print(to_json(facts))
        else:
            batch = survey.batch
            if batch is not None and batch.position.step.window.stage.batch_transforms:
                batch = prepared.pipeline.transform_batch(batch.tensors())
            show(facts, survey.lengths, batch, prepared.encoding)
    return 0
