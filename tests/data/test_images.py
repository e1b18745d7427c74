"""JPEG and PNG files as data."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import autocast
from autocast.passes.normalize import load_graph
from tests.support.commands import cli, refusal
from tests.support.graphs import PIXELS, parse, taking
from tests.support.models import read_feeds

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
DETR = {"image_processor_type": "DetrImageProcessor"}


def arrays(data, preprocess, shape="1,3,8,8", kind="float", **options):
    feeds = read_feeds(load_graph(taking(shape, kind)), data, preprocess=preprocess, **options)
    return [feeds[index]["x"] for index in range(len(feeds))]


def resized(width, height, resample=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(PIXELS).resize((width, height), resample))


@pytest.fixture
def photo(here):
    Image.fromarray(PIXELS).save("a.png")
    return "a.png"


def test_imagenet_crops_the_centre_and_normalises(photo):
    (x,) = arrays(photo, "imagenet", "1,3,7,7")
    assert x[0].transpose(1, 2, 0) == pytest.approx((resized(13, 8)[:7, 3:10] / 255 - MEAN) / STD, abs=1e-6)


def test_yolo_letterboxes(photo):
    (x,) = arrays(photo, "yolo", "1,10,10,3")
    # Without antialiasing, as in Ultralytics, halving gives the mean of four pixels.
    halved = PIXELS.reshape(6, 2, 10, 2, 3).mean((1, 3))
    assert x[0, 2:8] == pytest.approx(halved / 255, abs=1 / 255) and x[0, [0, 1, 8, 9]] == pytest.approx(114 / 255)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 8, "feature_extractor_type": "ViTFeatureExtractor"}, lambda: resized(8, 8)),
        ({"size": {"max_height": 6, "max_width": 100}, **DETR}, lambda: resized(10, 6)),
        ({"size": {"shortest_edge": 9, "longest_edge": 10}, **DETR}, lambda: resized(10, 6)),
        (
            {"size": 7, "crop_pct": 0.875, "resample": 3, "feature_extractor_type": "ConvNextFeatureExtractor"},
            lambda: resized(13, 8, Image.Resampling.BICUBIC)[:7, 3:10],
        ),
    ],
)
def test_a_processor_file_is_followed(photo, here, config, expected):
    (here / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": 0.25, **config}))
    (x,) = arrays(photo, "preprocessor_config.json", "N,H,W,3")
    assert x[0] == pytest.approx((expected() / 255 - 0.5) / 0.25, abs=1e-6)


def test_images_as_people_save_them_give_the_same_pixels(here):
    grey, exif = PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.dstack([grey] * 3)).save("1.png")
    Image.fromarray(grey).save("2.PNG")
    Image.fromarray(np.dstack([grey] * 3 + [np.full_like(grey, 255)])).save("3.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("4.png")
    Image.fromarray(np.rot90(grey)).save("5.png", exif=exif)
    Image.fromarray(np.rot90(grey)).save("6.JPG", exif=exif, quality=100)
    (here / "labels.json").write_text('{"1.png": "cat"}')
    (here / "._1.png").write_bytes(b"left by macOS")
    found = arrays(".", "raw", "1,H,W,3", "uint8")
    assert len(found) == 6 and all(abs(x[0].astype(int) - grey[..., None]).max() <= 2 for x in found)


def test_size_layout_and_batch_come_from_the_model_or_the_flag(photo):
    assert arrays(photo, "raw", "N,C,H,W", input_shapes="x:[1,1,4,6]")[0].shape == (1, 1, 4, 6)
    assert arrays(photo, "raw", "N,C,H,W", input_shapes="*:[1,1,4,6]")[0].shape == (1, 1, 4, 6)
    assert arrays(photo, "imagenet", "2,3,8,8")[0].shape == (2, 3, 8, 8)
    assert arrays("*.png", "yolo", "3,8,8")[0].shape == (3, 8, 8)


def test_a_folder_of_photos_converts_also_in_a_batch(photo, here):
    onnx.save(taking(), "m.onnx")
    assert autocast.convert("m.onnx", ".", preprocess="imagenet").report.passed
    (here / "jobs.toml").write_text('[[job]]\nonnx_path = "m.onnx"\ncalibration_data = "*.png"\npreprocess = "yolo"')
    assert cli("batch", "jobs.toml").code == 0


def test_nothing_is_guessed(photo, here):
    onnx.save(taking(), "m.onnx"), onnx.save(taking("N,3,H,W"), "free.onnx")
    (here / "labels.json").write_text('{"a.png": "cat"}')
    flags = ["--onnx_path", "m.onnx", "-d", "."]
    assert all(word in refusal(*flags) for word in ("imagenet", "yolo", "raw", "preprocessor_config.json"))
    assert "must be imagenet" in refusal(*flags, "--preprocess", "imagnet")
    assert "AutoImageProcessor cannot load" in refusal(*flags, "--preprocess", "labels.json")
    assert "--input_shapes" in refusal("--onnx_path", "free.onnx", "-d", ".", "--preprocess", "yolo")
    (here / "b.jpg").write_bytes(b"not an image")
    assert "b.jpg: cannot read this image" in refusal(*flags, "--preprocess", "raw")


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ("ViTImageProcessor", lambda: resized(6, 6) / 127.5 - 1),
        ("SiglipImageProcessorFast", lambda: resized(6, 6, Image.Resampling.BICUBIC) / 127.5 - 1),
        ("DeiTImageProcessor", lambda: resized(6, 6, Image.Resampling.BICUBIC)[1:5, 1:5] / 127.5 - 1),
    ],
)
def test_a_key_that_is_left_out_takes_its_classs_default_also_in_a_joint_file(photo, here, processor, expected):
    settings = {"image_processor_type": processor, "size": {"height": 6, "width": 6}, "crop_size": 4}
    (here / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (x,) = arrays(photo, ".", "N,H,W,3")
    assert x[0] == pytest.approx(expected(), abs=1e-6)


def test_the_processor_beside_the_model_feeds_every_input_at_the_models_size(photo, here):
    model = parse(
        "g (float[1,3,4,6] pixel_values, int64[1,2,2] pixel_mask) => (float[1,3,4,6] y) { y = Tanh (pixel_values) }"
    )
    onnx.save(model, "m.onnx")
    (here / "preprocessor_config.json").write_text(json.dumps(DETR))
    (here / "classes.txt").write_text("cat")
    (feed,) = read_feeds(load_graph("m.onnx"), ".")
    assert feed["pixel_values"][0].transpose(1, 2, 0) == pytest.approx((resized(6, 4) / 255 - MEAN) / STD, abs=1e-5)
    assert feed["pixel_mask"].tolist() == [[[1, 1], [1, 1]]]


def test_malformed_exif_names_its_file(here):
    turned = b"\x01\x12\0\x03\0\0\0\x01\0\x06\0\0"
    text_for_a_number = b"\x01\x1a\0\x02\0\0\0\x02x\0\0\0"
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + turned + text_for_a_number + bytes(4)
    Image.fromarray(PIXELS).save("odd.png", exif=exif)
    with pytest.raises(autocast.CalibrationDataError, match=r"odd\.png"):
        arrays("odd.png", "raw")
