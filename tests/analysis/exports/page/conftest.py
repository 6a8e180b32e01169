import pytest

from opprofd.analysis.exports import export
from opprofd.analysis.exports.html import write_html
from tests.support.browser import Browser
from tests.support.export_profiles import (
    profile_of,
)


@pytest.fixture(scope="package")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Afterwards it must have asked for nothing, and logged no error."""
    path = tmp_path / "report.html"

    def show(windows, verdict=None, against=None, **options):
        profile = profile_of(windows)
        if verdict:
            profile.verdict = verdict
        if against:
            with path.open("wb") as file:
                write_html(profile, None, file, against)
        else:
            export(profile, path, **options)
        browser.open(path.as_uri())
        return browser

    yield show
    assert (browser.requests(), browser.errors()) == ([path.as_uri()], [])
