"""Calibration data as people save it, for a model with a fixed batch size.

Only the last sample overflows FP16, so a reader that drops or misreads it gives a wrong model.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests.cases.kit import Draw, Feed, build

Inputs = dict[str, str]  # name -> declaration in ONNX's text format
ONE: Inputs = {"image": "float[1,3,16]"}
FOUR: Inputs = {"image": "float[4,3,16]"}
FREE: Inputs = {"image": "float[N,T,16]"}


@dataclass(frozen=True)
class Form:
    inputs: Inputs
    write: Callable[[Path], Path]
    refusal_names: tuple[str, ...] = ()  # empty where the file must be accepted


def model(inputs: Inputs) -> onnx.ModelProto:
    """`loud` overflows on the last sample; `calm` never does. Further inputs pass through."""
    shape = inputs["image"]
    others = {name: kind for name, kind in inputs.items() if name != "image"}
    text = f"""g ({", ".join(f"{kind} {name}" for name, kind in inputs.items())})
    => ({", ".join([f"{shape} y", f"{shape} z", *(f"{kind} {name}_out" for name, kind in others.items())])}) {{
        [loud] y = MatMul (image, big)
        bounded = Tanh (image)
        [calm] z = MatMul (bounded, w)
        {" ".join(f"{name}_out = Identity ({name})" for name in others)}
    }}"""
    d = Draw()
    return build(text, {"big": d.matrix(gain=20), "w": d.matrix()})


def images(count: int = 10) -> np.ndarray:
    array = Draw(1).normal(count, 3, 16)
    array[-1] *= 8000
    return array


def loud_feed(inputs: Inputs) -> Feed:
    extras = {
        "ids": np.zeros((1, 3), np.int64),
        "rate": np.array(1, np.int64),
        "knobs": np.ones(3, np.float32),
    }
    extras["state"] = np.zeros((2, 1, 8), np.float32)
    rows = 4 if inputs["image"] == FOUR["image"] else 1
    return {"image": images()[-rows:], **{name: extras[name] for name in inputs if name != "image"}}


def npz(save: Callable = np.savez, name: str = "calib.npz", /, **arrays: object) -> Callable[[Path], Path]:
    def write(folder: Path) -> Path:
        with (folder / name).open("wb") as file:
            save(file, **arrays)
        return folder / name

    return write


def folder_of(write_one: Callable[[Path, int, np.ndarray], object]) -> Callable[[Path], Path]:
    def write(folder: Path) -> Path:
        (folder := folder / "my samples é").mkdir()
        for index, image in enumerate(images()):
            write_one(folder, index, image[None])
        return folder

    return write


def with_macos_litter(folder: Path, index: int, image: np.ndarray) -> None:
    np.savez(folder / f"{index}.npz", image=image)
    for litter in (f"._{index}.npz", ".DS_Store", "README.txt"):
        (folder / litter).write_bytes(b"\x00\x05\x16\x07")


def onnx_data_set(folder: Path, index: int, image: np.ndarray) -> None:
    (folder := folder / f"test_data_set_{index}").mkdir()
    onnx.save_tensor(numpy_helper.from_array(image), folder / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(image * 0), folder / "output_0.pb")


def early_polygraphy_json(folder: Path) -> Path:
    feeds = []
    for image in images():
        np.save(file := io.BytesIO(), image[None])
        feeds.append({"image": {"array": file.getvalue().decode("latin-1"), "polygraphy_class": "ndarray"}})
    (folder / "inputs.json").write_text(json.dumps(feeds))
    return folder / "inputs.json"


def polygraphy_json(folder: Path) -> Path:
    from polygraphy.json import save_json

    save_json([{"image": image[None]} for image in images()], str(folder / "inputs.json"))
    return folder / "inputs.json"


def rezipped_on_macos(folder: Path) -> Path:
    with zipfile.ZipFile(path := npz(image=images())(folder), "a") as archive:
        archive.writestr("__MACOSX/._image.npy", b"\x00\x05\x16\x07")
    return path


def cut_to(share: float) -> Callable[[Path], Path]:
    def write(folder: Path) -> Path:
        content = (path := npz(image=images())(folder)).read_bytes()
        path.write_bytes(content[: int(len(content) * share)])
        return path

    return write


def with_nan() -> np.ndarray:
    array = images()
    array[6, 1, 2] = np.nan
    return array


def one_bad_file(folder: Path, index: int, image: np.ndarray) -> None:
    np.savez(folder / f"sample_{index}.npz", image=image[..., :8] if index == 8 else image)


IDS: Inputs = {**ONE, "ids": "int64[1,3]"}
FORMS: dict[str, Form] = {
    "ten_samples_for_batch_one": Form(ONE, npz(image=images())),
    "ten_samples_for_batch_four": Form(FOUR, npz(image=images())),
    "fewer_samples_than_the_batch": Form(FOUR, npz(image=images()[-2:])),
    "free_batch": Form(FREE, npz(image=images())),
    "compressed": Form(ONE, npz(np.savez_compressed, image=images())),
    "upper_case_suffix": Form(ONE, npz(np.savez, "CALIB.NPZ", image=images())),
    "positional_member": Form(ONE, npz(arr_0=images())),
    "npy": Form(ONE, npz(lambda file, image: np.save(file, image), "calib.npy", image=images())),
    "float64": Form(ONE, npz(image=images().astype(np.float64))),
    "big_endian": Form(ONE, npz(image=images().astype(">f4"))),
    "fortran_order": Form(ONE, npz(image=np.asfortranarray(images()))),
    "stacked_on_a_new_axis": Form(ONE, npz(image=images()[:, None])),
    "one_sample_without_batch_axis": Form(ONE, npz(image=images()[-1])),
    "labels_beside_the_inputs": Form(ONE, npz(image=images(), labels=np.arange(10))),
    "int32_ids": Form(IDS, npz(image=images(), ids=np.zeros((10, 3), np.int32))),
    "one_scalar_for_all": Form({**ONE, "rate": "int64"}, npz(image=images(), rate=16000)),
    "one_scalar_per_sample": Form({**ONE, "rate": "int64"}, npz(image=images(), rate=np.full(10, 16000))),
    "side_input_without_batch_axis": Form({**ONE, "knobs": "float[3]"}, npz(image=images(), knobs=np.ones(3, "f4"))),
    "batch_on_the_second_axis": Form(
        {"image": "float[B,3,16]", "state": "float[2,B,8]"},
        npz(image=images(), state=np.zeros((2, 10, 8), "f4")),
    ),
    "rezipped_on_macos": Form(ONE, rezipped_on_macos),
    "folder_of_npz": Form(ONE, folder_of(lambda f, i, image: np.savez(f / f"{i}.npz", image=image))),
    "folder_of_npy": Form(ONE, folder_of(lambda f, i, image: np.save(f / f"{i}.npy", image))),
    "folder_of_batches": Form(
        ONE, folder_of(lambda f, i, a: np.savez(f / f"{i}.npz", image=np.concatenate([a * 0, a])))
    ),
    "folder_of_varied_lengths": Form(
        FREE, folder_of(lambda f, i, image: np.savez(f / f"{i}.npz", image=np.tile(image, (1, i, 1))))
    ),
    "folder_with_macos_litter": Form(ONE, folder_of(with_macos_litter)),
    "onnx_test_data_sets": Form(ONE, folder_of(onnx_data_set)),
    "early_polygraphy_json": Form(ONE, early_polygraphy_json),
    "polygraphy_json": Form(ONE, polygraphy_json),
    "channels_last": Form(ONE, npz(image=images().transpose(0, 2, 1)), ("image", "[1, 3, 16]", "[10, 16, 3]")),
    "misspelt_input": Form(IDS, npz(image=images(), IDs_=np.zeros((10, 3), np.int64)), ("ids", "IDs_")),
    "unequal_sample_counts": Form(IDS, npz(image=images(), ids=np.zeros((7, 3), np.int64)), ("ids", "7", "10")),
    "fractional_ids": Form(IDS, npz(image=images(), ids=np.full((10, 3), 0.5)), ("ids", "int64")),
    "nan_in_a_sample": Form(ONE, npz(image=with_nan()), ("image", "NaN", "6")),
    "no_samples": Form(ONE, npz(image=images()[:0]), ("image",)),
    "pickled_dict": Form(ONE, npz(arr_0={"image": images()}), ("pickle", "savez")),
    "truncated": Form(ONE, cut_to(0.5), ("calib.npz",)),
    "empty_file": Form(ONE, cut_to(0), ("calib.npz", "empty")),
    "missing_file": Form(ONE, lambda folder: folder / "absent.npz", ("absent.npz",)),
    "one_bad_file_in_a_folder": Form(ONE, folder_of(one_bad_file), ("sample_8.npz", "image")),
}
