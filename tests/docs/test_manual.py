"""The manual: its examples run, its API reference is current, and its links and paths resolve."""

import re
import runpy

import pytest
from paths import REPOSITORY_ROOT

EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
PAGES_WITH_EXAMPLES = [
    page
    for page in [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]
    if EXAMPLE_PATTERN.search(page.read_text())
]


def list_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run_and_print_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLE_PATTERN.findall(page.read_text())), {"__name__": "__main__"})
    assert capsys.readouterr().out


def test_api_reference_matches_docstrings():
    make_api = runpy.run_path(str(REPOSITORY_ROOT / "docs" / "make_api.py"))
    assert make_api["render_reference"]() == make_api["OUTPUT_PATH"].read_text("utf-8"), (
        "docs/api.md is outdated; run docs/make_api.py"
    )


def test_relative_links_and_anchors_resolve():
    for page in [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("*/*.md")]:
        for path, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to the missing file {path}"
            if anchor:
                assert anchor in list_anchors(target)


def test_referenced_source_files_exist():
    for page, base_directory in [
        ("CONTRIBUTING.md", REPOSITORY_ROOT),
        ("docs/design.md", REPOSITORY_ROOT / "jaxadv"),
    ]:
        for path in re.findall(r"`(\w+/[\w/]*\.py)`", (REPOSITORY_ROOT / page).read_text("utf-8")):
            assert (base_directory / path).exists() or (REPOSITORY_ROOT / path).exists(), (
                f"{page} references the missing file {path}"
            )
