"""`make test-quick` has tests from every folder, and its list of slow tests is up to date."""

import pytest

import quick_tests


@pytest.fixture
def everything(request):
    if request.config.args_source is pytest.Config.ArgsSource.ARGS:
        pytest.skip("needs the whole suite to be collected")
    return request.config.stash[quick_tests.COLLECTED]


def test_every_folder_has_a_quick_test(everything):
    folders = {path.parent for path in quick_tests.TESTS.rglob("test_*.py")}
    quick, _ = quick_tests.split(everything)
    assert {item.path.parent for item in quick} == folders


def test_every_rule_matches_a_test(everything):
    for rule in quick_tests.read_rules():
        assert any(quick_tests.matches(rule, item.nodeid) for item in everything), rule
