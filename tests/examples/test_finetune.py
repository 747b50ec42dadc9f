"""The fine-tuning example, with a tiny random model in place of the pretrained one."""

import runpy
from pathlib import Path

import pytest
import torch

import anyattn

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A folder with one token a byte."""
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path / "m")
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=len(alphabet), num_key_value_heads=1, max_position_embeddings=50, initializer_range=0.2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "m")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with anyattn.patch("transformers") as handle:
        monkeypatch.setattr(anyattn, "patch", lambda *names: handle)
        yield str(tmp_path / "m")


def test_the_loss_falls_and_follows_eager_attention(model, tmp_path, capsys):
    options = ["--steps", "12", "--tokens", "192", "--learning-rate", "0.01", "--save", str(tmp_path / "out")]
    example["main"](["--model", model, "--compare", *options])
    table = [[float(cell) for cell in line.split()[-4:-1]] for line in capsys.readouterr().out.splitlines()[2:]]
    documents, ours, eager = torch.tensor(table).T
    assert len(ours) == 14 and documents.min() >= 4
    assert ours[-1] < ours[0] - 1
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.hidden_size == 32


def test_rows_are_full_and_lose_no_token():
    documents = [[1] * 7, [2] * 2, [3] * 11]
    rows = example["rows"](documents, 5)
    epoch = [next(rows) for _ in range(4)]
    assert [sum(map(len, row)) for row in epoch] == [5] * 4
    assert all(len(set(piece)) == 1 for row in epoch for piece in row)
    assert sorted(token for row in epoch for piece in row for token in piece) == [1] * 7 + [2] * 2 + [3] * 11


def test_a_file_from_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "text").write_bytes("\ufeff\r\nCafé\r\nau lait\r\n \t\r\n\r\nTwo\r\n".encode())
    assert example["read_documents"](tmp_path / "text") == ["Café\nau lait", "Two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é\n\nb".encode("cp1252"), "not UTF-8"),
        ("a\n\nb".encode("utf-16-le"), "not UTF-8"),
        (b"one\nparagraph", "blank lines"),
        (None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_before_any_download(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example["main"]([str(tmp_path / "text"), "--model", str(tmp_path / "absent")])
