"""What a newcomer types first gets the command that they wanted."""

import pytest

from tests.support.cli import opprofd


@pytest.mark.parametrize(
    ("typed", "cause", "remedy"),
    [
        ("record 1", "no command 'record'", "attach PID -o FILE"),
        ("trace 1", "takes no PID", "attach PID --trace"),
        ("attach train.py", "'train.py' is not a valid PID", "opprofd ps"),
        ("diagnose", "needs PID|FILE", "opprofd ps"),
        ("export -o flame.svg", "cannot tell the format", "use .html"),
    ],
)
def test_a_wrong_guess_names_the_right_command(typed, cause, remedy):
    first, second = opprofd(*typed.split(), code=2).stderr.splitlines()
    assert cause in first and remedy in second
