"""Listing the files below a location."""

import pytest

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath


def file_at_depth(top, depth):
    folder = top.joinpath(*["d"] * depth)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "file").touch()
    return "d/" * depth + "file"


def test_deep_files_are_listed_unless_a_depth_is_given(tmp_path):
    top, near, deep = (file_at_depth(tmp_path, depth) for depth in (0, 1, 20))
    assert set(LocalPath(tmp_path).files()) == {top, near, deep}
    assert set(LocalPath(tmp_path).files(depth=1)) == {top, near}
    assert set(LocalPath(tmp_path).files(depth=0)) == {top}


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    top = tmp_path / "top"
    own = file_at_depth(top, 1)
    file_at_depth(tmp_path / "other", 0)
    (top / "other").symlink_to("../other")
    (top / "d" / "again").symlink_to(".")
    (top / "up").symlink_to("..")
    (tmp_path / "other" / "back").symlink_to(top)
    assert set(LocalPath(top).files()) == {own, "other/file"}


def test_a_tree_that_is_too_deep_is_refused_and_not_listed_in_part(tmp_path):
    file_at_depth(tmp_path, 33)
    with pytest.raises(CheckpointError, match="more than 32 folders deep"):
        list(LocalPath(tmp_path).files())
