"""Replacing a file gives nobody new access to it."""

import os

from autocast.files import write_whole
from tests.support.commands import posix_only


@posix_only
def test_the_draft_of_an_existing_file_is_private_and_the_result_keeps_the_mode(here):
    output = here / "m.onnx"
    output.write_bytes(b"old")
    output.chmod(0o640)
    draft_modes = []

    def chunks():
        yield b"new"
        draft_modes.extend(draft.stat().st_mode & 0o777 for draft in here.glob(".*.partial"))

    write_whole(output, chunks())
    assert draft_modes == [0o600]
    assert (output.read_bytes(), output.stat().st_mode & 0o777) == (b"new", 0o640)


@posix_only
def test_a_new_file_gets_the_usual_mode(here):
    (here / "plain").write_bytes(b"")
    write_whole(here / "ours", [b""])
    assert os.stat("ours").st_mode == os.stat("plain").st_mode
