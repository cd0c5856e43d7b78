import json
import os

from benchmarks import gpu


def test_every_row_of_the_gpu_benchmark_runs_at_a_tiny_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RUNNER_CACHE", os.environ["RUNNER_CACHE"])  # so that it is put back
    assert gpu.main(["--tiny", "--out", str(tmp_path / "gpu.json")]) == 0
    measured = json.loads((tmp_path / "gpu.json").read_text())
    assert list(measured) == list(gpu.ROWS)
    assert all(row["progress/steps"] and row["speed/real_tokens_per_s"] > 0 for row in measured.values())
    assert "chat_lora\t" in capsys.readouterr().out
