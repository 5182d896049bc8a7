"""Each public docstring is in the API reference, documents its return value, and has a doctest."""

import doctest
import inspect
import re
import runpy

import pytest
from paths import REPOSITORY_ROOT

import jaxadv as ja

MAKE_API = runpy.run_path(str(REPOSITORY_ROOT / "docs" / "make_api.py"))
LISTED_NAMES = " ".join(MAKE_API["SECTIONS"].values()).split()
PUBLIC_OBJECTS = dict(item for name in LISTED_NAMES for item in MAKE_API["list_public_names"](name))
# The types that only jaxadv instantiates. Each is covered by the doctest of a function that returns
# it.
RECORD_TYPES = {"Brief", "Observation", "Report", "Run", "Scores"}
NAMES_WITH_EXAMPLES = [
    name
    for name, value in PUBLIC_OBJECTS.items()
    if callable(value)
    and name not in RECORD_TYPES
    and name.rpartition(".")[0] not in MAKE_API["METHODS"]
]


def run_doctest(name, docstring, namespace):
    """Run the examples in `docstring` in a copy of `namespace`, and return that copy."""
    test = doctest.DocTestParser().get_doctest(docstring, dict(namespace), name, None, 0)
    runner, failures = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    results = runner.run(test, out=failures.append, clear_globs=False)
    assert results.attempted, f"The docstring of {name} has no example"
    if results.failed:
        pytest.fail("".join(failures), pytrace=False)
    return test.globs


@pytest.fixture(scope="module")
def example_namespace():
    """The globals of the package's doctest, so that all examples share one compiled model."""
    return run_doctest("jaxadv", ja.__doc__, {"__name__": "__main__"})


def test_api_reference_lists_each_export_once():
    exports = set(re.findall(r"(\w+) as \1\b", inspect.getsource(ja))) - {"__version__", "name"}
    assert sorted(LISTED_NAMES) == sorted(exports), "Update SECTIONS in docs/make_api.py"
    assert MAKE_API["METHODS"].keys() <= PUBLIC_OBJECTS.keys()
    assert [name for name, value in PUBLIC_OBJECTS.items() if not value.__doc__] == []


def test_docstrings_have_returns_section_and_example_output():
    for name in NAMES_WITH_EXAMPLES:
        value = PUBLIC_OBJECTS[name]
        if inspect.isfunction(value):
            if inspect.signature(value).return_annotation is None:
                continue
            assert "\nReturns:\n" in inspect.getdoc(value), name
        examples = doctest.DocTestParser().get_examples(value.__doc__)
        assert any(example.want for example in examples), name


@pytest.mark.parametrize("name", NAMES_WITH_EXAMPLES)
def test_docstring_example_passes(name, example_namespace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_doctest(name, PUBLIC_OBJECTS[name].__doc__, example_namespace)
