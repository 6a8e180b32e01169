import pytest

from opprofd.analysis.classify.user_code import is_user_file, short_path, user_frame
from opprofd.analysis.window.stacks import Frame

SITE = "/env/lib/python3.11/site-packages/"
STANDARD = "/usr/lib/python3.11/"


@pytest.mark.parametrize(
    "file",
    ["/w/train.py", "train.py", "/home/me/torch/train.py", "/w/jax/model.py", "datasets/coco.py", "<stdin>"],
)
def test_the_users_files(file):
    assert is_user_file(file)


@pytest.mark.parametrize(
    "file",
    [
        SITE + "timm/models/resnet.py",
        "/usr/lib/python3/dist-packages/yaml/loader.py",
        STANDARD + "threading.py",
        "<frozen runpy>",
        "<eval_with_key>.3",
        "__init__",
        "/tmp/torchinductor_me/ab/cabc.py",
        "/src/pytorch/torch/nn/modules/linear.py",
        "/src/pytorch/torch/_tensor.py",
        "/src/Paddle/build/python/paddle/nn/layer/layers.py",
        "/src/transformers/src/transformers/trainer.py",
        "torch/nn/functional.py",
        "",
    ],
)
def test_libraries_files(file):
    assert not is_user_file(file)


@pytest.mark.parametrize(
    ("files", "index"),
    [
        (["/w/train.py", "/w/net.py", SITE + "timm/resnet.py"], 1),
        (
            [
                "/env/bin/fit",
                SITE + "click/core.py",
                SITE + "mine/a.py",
                SITE + "mine/b.py",
                SITE + "timm/c.py",
            ],
            3,
        ),
        (["<frozen runpy>", SITE + "mine/__main__.py", SITE + "torch/_tensor.py"], 1),
        (["/home/me/bin/train", SITE + "torch/_tensor.py"], 0),
        (["<string>", "<string>", SITE + "torch/_tensor.py"], 1),
        (
            ["<string>", STANDARD + "multiprocessing/spawn.py", SITE + "torch/utils/data/_utils/worker.py"],
            None,
        ),
        ([STANDARD + "threading.py"], None),
        ([], None),
    ],
)
def test_the_innermost_frame_of_the_users(files, index):
    stack = tuple(Frame("f", file, line) for line, file in enumerate(files))
    assert user_frame(stack) == (None if index is None else stack[index])


def test_only_libraries_paths_are_shortened():
    files = [SITE + "torch/_tensor.py", STANDARD + "queue.py", "/w/train.py"]
    assert list(map(short_path, files)) == ["torch/_tensor.py", "queue.py", "/w/train.py"]
