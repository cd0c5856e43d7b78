"""BLEU of scripts that are written without spaces."""

import pytest
import sacrebleu

from runner.tasks.answers.metrics import signatures, text_metrics


@pytest.mark.parametrize(
    ("tokenizer", "references"),
    [
        ("zh", ["今天的天气非常好。", "我用 Python 写了一个程序。"]),
        ("char", ["今日はとても良い天気ですね。", "駅まで歩いて行きます。"]),
        ("char", ["วันนี้อากาศดีมาก", "ฉันชอบกินข้าว"]),
        ("13a", ["The sign said 北京 and nothing else .", "오늘 날씨가 정말 좋네요 그렇죠"]),
    ],
)
def test_equal_outputs_get_a_full_bleu_and_others_sacrebleus(tokenizer, references):
    listed, outputs = [[text] for text in references], [text[:-3] for text in references]
    assert text_metrics(references, listed)["bleu"].value() == pytest.approx(100)
    expected = sacrebleu.corpus_bleu(outputs, [references], tokenize=tokenizer).score
    assert text_metrics(outputs, listed)["bleu"].value() == pytest.approx(expected) and 0 < expected < 100
    assert f"tok:{tokenizer}|" in signatures(listed)["signature/bleu"]
