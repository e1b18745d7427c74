"""Text and audio as data, through the model's own processor."""

import json
import logging

import numpy as np
import onnx
import pytest
import soundfile
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import autocast
from autocast.passes.normalize import load_graph
from tests.support.commands import cli, refusal
from tests.support.graphs import parse, taking
from tests.support.models import read_feeds

WORDS = ["?", "|", "a", "b", "köln"]
LONGEST = 12


def save_tokenizer(folder, **settings):
    folder.mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A", "$A | $B:1", [("|", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": LONGEST, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_encoder(path="m.onnx", shape="N,T", names=("input_ids", "attention_mask", "token_type_ids")):
    inputs = ", ".join(f"int64[{shape}] {name}" for name in names)
    onnx.save(parse(f"g ({inputs}) => (float[{shape}] y) {{ f = Cast <to = 1> ({names[0]})  y = Tanh (f) }}"), path)


def values(data, name="input_ids", model="m.onnx", **options):
    return [feed[name].tolist() for feed in read_feeds(load_graph(model), data, **options)]


@pytest.fixture
def export(here):
    save_tokenizer(here)
    save_encoder()
    (here / "a.txt").write_text("a b\nköln\n", "utf-8")
    return here


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "a b\nköln"),
        ("Notepad.TXT", "\ufeffa b\r\n\r\n  \r\nköln\r\n"),
        ("separators.txt", "a\u2028b\rköln\r"),
        (
            "rows.jsonl",
            '\ufeff{"id": "b", "text": "a b"}\r\n\n{"text": " "}\n{"text": "k\\u00f6ln", "text_pair": null}',
        ),
        ("field.jsonl", '{"id": 1, "prompt": "a b"}\n{"prompt": "köln"}\n'),
    ],
)
def test_texts_as_people_save_them_give_the_same_tokens(export, name, content):
    (export / name).write_bytes(content.encode())
    assert values(name) == [[[2, 3]], [[4]]]


def test_a_pair_has_two_segments_whatever_the_inputs_are_called(export):
    save_encoder(names=("ids", "input_mask", "segment_ids", "position_ids"))
    (export / "a.jsonl").write_text('{"text_pair": "b b", "text": "a"}')
    found = [values("a.jsonl", name)[0][0] for name in ("ids", "input_mask", "segment_ids", "position_ids")]
    assert found == [[2, 1, 3, 3], [1, 1, 1, 1], [0, 0, 1, 1], [0, 1, 2, 3]]


def test_a_long_text_is_cut_with_a_note(export, caplog):
    (export / "a.txt").write_text("a " * 50 + "\nb")
    with caplog.at_level(logging.INFO, "autocast"):
        assert values("a.txt") == [[[2] * LONGEST], [[3]]]
    assert "Cut 1 text to 12 tokens" in caplog.text
    (export / "config.json").write_text('{"model_type": "bert", "max_position_embeddings": 5}')
    assert values("a.txt")[0] == [[2] * 5]


def test_a_fixed_shape_is_filled(export):
    save_encoder(shape="2,3")
    assert values("a.txt", "attention_mask") == [[[1, 1, 0], [1, 0, 0]]]


def test_a_decoders_prompt_leaves_room_for_the_generated_tokens(export):
    decoder = """g (int64[N,T] input_ids, float[N,past_length,5] past) => (float[N,T,5] logits, float[N,total,5] present)
        <float[5,5] table = {0,1,0,0,0, 0,0,1,0,0, 0,0,0,1,0, 0,0,0,0,1, 1,0,0,0,0}> {
        logits = Gather (table, input_ids)
        present = Concat <axis = 1> (past, logits) }"""
    onnx.save(parse(decoder), "m.onnx")
    (export / "a.txt").write_text("a " * 50)
    assert values("a.txt", steps=2) == [[[2] * (LONGEST - 2)], [[3]], [[4]]]


def test_the_tokenizer_is_named_or_lies_above_a_folder_called_onnx(export):
    for folder in ("onnx", "other"):
        (export / folder).mkdir()
        save_encoder(f"{folder}/m.onnx")
    assert values("a.txt", model="onnx/m.onnx") == values("a.txt", model="other/m.onnx", preprocess=".")
    message = refusal("--onnx_path", "other/m.onnx", "-d", "a.txt")
    assert all(word in message for word in ("--preprocess", "script.py", "record"))


def test_a_tokenizer_without_its_vocabulary_is_refused(export):
    save_tokenizer(export, tokenizer_class="BertTokenizer")
    (export / "tokenizer.json").unlink()
    assert "--preprocess" in refusal("--onnx_path", "m.onnx", "-d", "a.txt")


def test_code_in_the_folder_never_runs(export):
    save_tokenizer(export, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    (export / "own.py").write_text(f"open({str(export / 'ran')!r}, 'w')")
    cli("--onnx_path", "m.onnx", "-d", "a.txt")
    assert not (export / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("b.txt", "köln".encode("cp1252"), ["UTF-8"]),
        ("b.txt", b"version https://git-lfs.github.com/spec/v1", ["git lfs pull"]),
        ("b.txt", b"\n \n", ["no samples"]),
        ("b.jsonl", b'{"text": "a"}\n{"text": ', ["line 2", "not JSON"]),
        ("b.jsonl", b'{"query": "a", "passage": "b"}', ["line 1", "text_pair"]),
        ("b.jsonl", b'{"body": "a"}\n{"id": 2, "body": null}', ["line 2", "'body'"]),
        ("b.jsonl", b'{"id": "a"}\n{"id": "b", "text": "b"}', ["line 1", "'text'"]),
        ("b.jsonl", b'{"text_pair": "a"}', ["line 1", "'text'"]),
        ("b.csv", b"a,b", ["script.py", "record"]),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_fix(export, name, content, words):
    (export / name).write_bytes(content)
    message = refusal("--onnx_path", "m.onnx", "-d", name)
    assert all(word in message for word in words)


def test_notes_in_a_folder_are_not_samples(export):
    (export / "README.txt").write_text("b b b")
    assert values(".") == values("a.txt")
    np.savez("b.npz", input_ids=[[1]], attention_mask=[[1]], token_type_ids=[[0]])
    assert values(".") == [[[1]]]


def test_a_job_runs_again_when_the_tokenizer_changes(export):
    (export / "jobs.toml").write_text('[[job]]\nonnx_path = "m.onnx"\ncalibration_data = "a.txt"')
    assert cli("batch", "jobs.toml").code == 0
    (export / "tokenizer.json").write_text("{")
    assert cli("batch", "jobs.toml").code != 0


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)


@pytest.fixture
def listener(here):
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000, "do_normalize": False}
    (here / "preprocessor_config.json").write_text(json.dumps(settings))
    onnx.save(taking("N,T"), "m.onnx")
    return here


def test_audio_at_any_rate_and_with_any_channels_gives_the_same_waveform(listener):
    soundfile.write("1.wav", tone(8000), 8000)
    soundfile.write("2.FLAC", np.stack([2 * tone(44100), 0 * tone(44100)], axis=1), 44100)
    (listener / "transcripts.txt").write_text("A hum.")
    clips = np.concatenate(values(".", "x"))
    assert clips.shape == (2, 800) and abs(clips - tone(8000))[:, 20:-20].max() < 2e-3
    assert autocast.convert("m.onnx", ".").report.passed


@pytest.mark.parametrize("length", [500, 1000])
def test_a_clip_takes_the_models_fixed_length(listener, length):
    onnx.save(taking(f"1,{length}"), "m.onnx")
    soundfile.write("1.wav", tone(8000), 8000)
    assert values("1.wav", "x")[0][0] == pytest.approx(np.pad(tone(8000), (0, 200))[:length], abs=1e-4)


def test_a_damaged_clip_is_named(listener):
    (listener / "1.wav").write_bytes(b"RIFF")
    assert "1.wav: cannot read" in refusal("--onnx_path", "m.onnx", "-d", "1.wav")
