import subprocess

import pytest

from tests.deploy.files import DEPLOY
from tests.support.needs import need_tool


@pytest.mark.external
def test_promtool_passes_the_alert_rule_tests():
    subprocess.run(
        [need_tool("promtool"), "test", "rules", "alerts_test.yml"], cwd=DEPLOY / "prometheus", check=True
    )
