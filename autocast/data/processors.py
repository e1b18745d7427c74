"""Turns text and audio into sources with the model's own Hugging Face processor, which ``images.py`` also loads here.

    a file -> samples -> the tokenizer, feature extractor or image processor -> arrays -> the model's inputs

The processor's files lie beside the model, or where ``--preprocess`` says. Only the classes that come with
``transformers`` are used, so no code of that folder runs, and nothing is downloaded. They need no PyTorch.
The libraries are optional dependencies, and are imported only when such a file is read.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from autocast import parsing
from autocast.data.columns import Input, Source, spooled_feed
from autocast.data.formats import OTHER_WAYS, Context, first_bytes
from autocast.data.rollout import DEFAULT_STEPS, MASK, POSITIONS, SEGMENTS
from autocast.errors import AutocastError, CalibrationDataError, UsageError, brief, counted, listing
from autocast.graph.protos import DeclaredShape
from autocast.graph.weights import Array
from autocast.log import logger, progress

_Sample = TypeVar("_Sample")

# Finding and loading a processor

_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_SETTINGS = (*_CONFIGS, *_TOKENIZER_FILES, "config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
_LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}


class Medium(NamedTuple):
    """A kind of data that needs a processor."""

    extra: str  # the extra that installs the libraries
    suffixes: Sequence[str]
    auto_class: str  # the class of transformers that loads the processor
    files: Sequence[str]  # any of these shows that a folder has such a processor

    def among(self, paths: Sequence[Path]) -> list[Path]:
        return [path for path in paths if path.suffix.lower() in self.suffixes]

    def require(self, module: str) -> None:
        if find_spec(module) is None:
            raise UsageError(f"This data needs {module}. Install onnx-autocast with its extra '{self.extra}'.")


_AUDIO_SUFFIXES = ".wav .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .snd .caf .w64 .rf64 .sph .nist .voc"
IMAGES = Medium("images", (".jpg", ".jpeg", ".png"), "AutoImageProcessor", _CONFIGS)
AUDIO = Medium("audio", _AUDIO_SUFFIXES.split(), "AutoFeatureExtractor", _CONFIGS)
TEXT = Medium("text", (".txt", ".jsonl"), "AutoTokenizer", _TOKENIZER_FILES)


def settings_files(text: str) -> list[Path]:
    """Return the files that this value of ``--preprocess`` may read, or no file for a named recipe."""
    if text in parsing.PREPROCESSINGS:
        return []
    path = Path(text)
    if path.is_file() and path.name in _SETTINGS:
        path = path.parent
    return [path / name for name in _SETTINGS if (path / name).is_file()] if path.is_dir() else [path]


def settings_beside(model: Path) -> list[Path]:
    """Return the processors' files beside a model. Hugging Face's repositories keep them above a folder ``onnx``."""
    folder = model.absolute().parent
    files = settings_files(str(folder))
    return files + settings_files(str(folder.parent)) if folder.name == "onnx" else files


def find_processor(medium: Medium, context: Context) -> Path | None:
    """Return the folder of the processor for this kind of data, or its file if that has an unusual name."""
    given, model = context.options.preprocess, context.graph.source
    files = []
    if given is not None:
        files = settings_files(given)
    elif isinstance(model, str | os.PathLike):
        files = settings_beside(Path(model))
    for file in files:
        if file.name in medium.files:
            return file.absolute().parent
        if file.name not in _SETTINGS:
            return file.absolute()
    return None


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    """Report a library's error as one of the data. Decoders and processors raise all kinds."""
    try:
        yield
    except (AutocastError, MemoryError):
        raise
    except Exception as error:
        raise CalibrationDataError(f"{what} ({brief(error)}). {OTHER_WAYS}") from error


def load_processor(medium: Medium, context: Context, data: Path) -> Any:
    """Return the model's processor for this kind of data. The file ``data`` is named if there is none."""
    path = find_processor(medium, context)
    if path is None or not path.exists():
        given = context.options.preprocess
        where = "beside the model" if given is None else f"at {given}"
        raise CalibrationDataError(
            f"{data}: this needs the model's {medium.files[0]}, and there is none {where}. "
            f"Give its folder as --preprocess. {OTHER_WAYS}"
        )
    medium.require("transformers")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it prints that PyTorch is missing
    import transformers

    with _explaining(f"{path}: {medium.auto_class} cannot load this --preprocess, and code in it is never run"):
        return getattr(transformers, medium.auto_class).from_pretrained(str(path), **_LOCAL_ONLY)


# From the processor's arrays to the model's inputs


def needed_inputs(context: Context) -> list[Input]:
    return [spec for spec in context.inputs if spec.required and spec.name not in context.may_be_left_out]


def main_input(name: str, context: Context, data: Path) -> Input:
    """Return the input for the processor's main array: the one of that name, or else the only one without a role."""
    needed = needed_inputs(context)
    named = [spec for spec in needed if spec.name == name]
    candidates = named or [spec for spec in needed if _role(spec) is None]
    if len(candidates) != 1:
        names = listing(spec.name for spec in needed)
        raise CalibrationDataError(f"{data}: this gives '{name}', but the model takes {names}. {OTHER_WAYS}")
    return candidates[0]


def _role(spec: Input) -> str | None:
    """Return the tokenizers' name for a mask, segments or positions, which exporters name in many ways."""
    roles = {"attention_mask": MASK, "token_type_ids": SEGMENTS, "position_ids": POSITIONS}
    return next((name for name, pattern in roles.items() if pattern.search(spec.name)), None)


def shape_of(spec: Input, context: Context) -> DeclaredShape | None:
    """Return the shape from --input_shapes, or else the declared one."""
    given = parsing.shape_for(spec.name, parsing.parse_shapes(context.options.input_shapes))
    return spec.shape if given is None else given


def _fixed_length(spec: Input, context: Context) -> int | None:
    """Return the length of a batch of tokens or waveforms, if it is fixed. A decoder of single tokens has none."""
    shape = shape_of(spec, context) or ()
    length = shape[1] if len(shape) == 2 else None
    return length if isinstance(length, int) and length > 1 else None


def in_batches(
    samples: Sequence[tuple[str, _Sample]],
    process: Callable[[list[_Sample]], Mapping[str, Array]],
    main: Input,
    context: Context,
    has_batch_axis: bool = True,
) -> Iterator[Source]:
    """Yield a source for each labelled sample, or for each batch of them if the model's batch size is fixed."""
    declared = main.dims[0] if has_batch_axis and len(main.dims) > 1 else None
    size = declared if isinstance(declared, int) and declared else 1
    needed = needed_inputs(context)
    with progress("Reading the data", len(samples), "sample") as step:
        for start in range(0, len(samples), size):
            labels, batch = zip(*samples[start : start + size], strict=True)
            label = labels[0] if len(batch) == 1 else f"{labels[0]} to {labels[-1]}"
            with _explaining(f"{label}: cannot read or preprocess this"):
                arrays = process(list(batch))
            feed: dict[str, Any] = {}
            for spec in context.inputs:
                name = spec.name if spec.name in arrays or spec not in needed else _role(spec)
                if name is not None and name in arrays:
                    feed[spec.name] = np.asarray(arrays[name] if has_batch_axis else arrays[name][0])
                elif spec in needed:
                    raise CalibrationDataError(f"{label}: this gives no '{spec.name}' for the model. {OTHER_WAYS}")
            yield Source(label, spooled_feed(feed, context.spool), is_one_feed=not has_batch_axis)
            for _ in batch:
                step()


# Text

_Text = tuple[str, ...]  # one text, or a pair


def _lines(path: Path) -> list[tuple[str, str]]:
    """Return each line that is not blank, with its label."""
    try:
        first_bytes(path)
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise CalibrationDataError(f"{path}: this is not UTF-8 ({brief(error)}). Save it as UTF-8.") from error
    except OSError as error:
        raise CalibrationDataError(f"{path}: cannot read: {brief(error)}.") from error
    return [(f"{path}, line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _json_texts(path: Path) -> Iterator[tuple[str, _Text]]:
    """Yield each row's "text" and "text_pair". If no row has either, the file's only string field is the text."""
    rows = []
    for label, line in _lines(path):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise CalibrationDataError(f"{label} is not JSON ({brief(error)}). Write one object a line.") from error
        rows.append((label, row if isinstance(row, dict) else {"text": row}))
    names = {key for _, fields in rows for key, value in fields.items() if isinstance(value, str) or key == "text"}
    field = min(names) if len(names) == 1 and "text_pair" not in names else "text"
    for label, fields in rows:
        keys = [field] if fields.get("text_pair") is None else [field, "text_pair"]
        if not all(isinstance(fields.get(key), str) for key in keys):
            raise CalibrationDataError(
                f"{label}: expected a string under {listing(keys)}, but found {fields!r:.80}. "
                f"Name the text 'text', and the second of a pair 'text_pair'. {OTHER_WAYS}"
            )
        texts = tuple(fields[key] for key in keys)
        if any(text.strip() for text in texts):
            yield label, texts


def _longest_text(tokenizer: Any, context: Context) -> int:
    """Return how many tokens the model has positions for, less those that a decoder generates after its prompt."""
    import transformers

    limit = min(int(tokenizer.model_max_length), np.iinfo(np.int32).max)  # 1e30 stands for no limit
    with suppress(Exception):  # the model's config.json is optional, and may be of an unknown architecture
        config = transformers.AutoConfig.from_pretrained(tokenizer.name_or_path, **_LOCAL_ONLY)
        if config.max_position_embeddings > 0:
            limit = min(limit, config.max_position_embeddings)
    steps = DEFAULT_STEPS if context.options.steps is None else context.options.steps
    return max(limit - steps, 1) if context.may_be_left_out else limit


def read_texts(files: Sequence[Path], context: Context) -> Iterator[Source]:
    """Tokenize the texts of .txt and .jsonl files. They are padded only to a length or a batch size that is fixed."""
    samples: list[tuple[str, _Text]] = []
    for file in files:
        is_json = file.suffix.lower() == ".jsonl"
        samples += _json_texts(file) if is_json else [(label, (line,)) for label, line in _lines(file)]
    tokenizer = load_processor(TEXT, context, files[0])
    folder, vocabularies = Path(tokenizer.name_or_path), tokenizer.vocab_files_names.values()
    # Without these files, transformers 5.27 makes a tokenizer for which every word is unknown.
    if vocabularies and not any((folder / name).exists() for name in (*vocabularies, "tokenizer.json")):
        raise CalibrationDataError(f"{folder}: there is no tokenizer.json here. Give its folder as --preprocess.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    main = main_input("input_ids", context, files[0])
    length = _fixed_length(main, context)
    limit = length or _longest_text(tokenizer, context)
    too_long: list[_Text] = []

    def tokenize(batch: list[_Text]) -> dict[str, Array]:
        texts = [each if len(each) == 2 else each[0] for each in batch]
        too_long.extend(each for each in batch if len(tokenizer(*each)["input_ids"]) > limit)
        arrays = tokenizer(
            texts,
            truncation=True,
            max_length=limit,
            padding="max_length" if length else "longest",
            return_attention_mask=True,
            return_token_type_ids=True,
            return_tensors="np",
        )
        positions = np.maximum(arrays["attention_mask"].cumsum(axis=1) - 1, 0)
        return {**arrays, "position_ids": positions, main.name: arrays["input_ids"]}

    yield from in_batches(samples, tokenize, main, context)
    if too_long:
        logger.info(
            "Cut %s to %s, the most that the model takes.", counted(len(too_long), "text"), counted(limit, "token")
        )


# Audio


def _waveform(path: Path, rate: int) -> Array:
    """Return the mean of a file's channels, resampled to ``rate`` samples a second."""
    import soundfile
    from scipy.signal import resample_poly

    with path.open("rb") as file:
        channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not channels.size:
        raise CalibrationDataError(f"{path}: this holds no sound. Remove or replace it.")
    return np.asarray(resample_poly(channels.mean(axis=1), rate, own_rate), np.float32)


def read_audio(files: Sequence[Path], context: Context) -> Iterator[Source]:
    """Give each clip to the feature extractor. Where the model fixes the length, a clip is cut or ends in silence."""
    AUDIO.require("soundfile")
    extractor = load_processor(AUDIO, context, files[0])
    name = extractor.model_input_names[0]
    main = main_input(name, context, files[0])

    def extract(batch: list[Path]) -> dict[str, Array]:
        rate = extractor.sampling_rate
        clips = [_waveform(path, rate) for path in batch]
        length = _fixed_length(main, context) or max(map(len, clips))
        clips = [np.pad(clip[:length], (0, max(length - len(clip), 0))) for clip in clips]
        arrays = extractor(clips, sampling_rate=rate, return_attention_mask=True, return_tensors="np")
        return {**arrays, main.name: arrays[name]}

    yield from in_batches([(str(file), file) for file in files], extract, main, context)
