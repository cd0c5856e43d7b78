"""What a run keeps for its reader: the groups behind its intervals, and its worst rows."""

import numpy as np
from support import TINY, read_csv, train

from runner.runs.row_metrics import read_row_metric


def test_a_run_resamples_the_groups_of_its_rows_and_worst_csv_starts_with_text_truth_and_prediction(tmp_path):
    generator, file = np.random.default_rng(0), tmp_path / "rows.csv"
    labels = generator.choice(["yes", "no"], 60)
    lines = (f"r{n}_{row},word{n} of {row},{labels[n]},a{n}\n" for n in range(60) for row in range(8))
    file.write_text("id,text,label,author\n" + "".join(lines))
    data = f"data=table data.path={file} data.text=text data.target=label data.id=id data.group=author"
    folder = train(tmp_path / "run", *data.split(), *TINY, "data.test_size=0.3", "trainer.max_epochs=1")
    for split in ("val", "test"):
        authors = [row["id"].partition("_")[0] for row in read_csv(folder.rows_dir / f"{split}.csv")]
        groups = read_row_metric(folder.row_metrics_file(split), "accuracy").groups.tolist()
        assert len(set(zip(authors, groups, strict=True))) == len(set(authors)) == len(set(groups)) < len(groups)
    results = folder.results()
    width = results["interval/test/accuracy/high"] - results["interval/test/accuracy/low"]
    assert width > 1.5 * 2 * 1.96 * (0.25 / results["data/test_rows"]) ** 0.5  # the widest over independent rows
    worst = read_csv(folder.path / "worst.csv")[0]
    assert list(worst)[:3] == ["input: text", "true: label", "predicted"]
    assert {worst["true: label"], worst["predicted"]} == {"yes", "no"} and worst["id"].startswith("r")
