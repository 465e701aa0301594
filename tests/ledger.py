"""A pytest plugin that lets CI's full run leave out what a newcomer's run has just passed.

All is collected as usual, and only a test that the file names is left out, so none can be lost.
"""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--write-passed", type=Path, metavar="FILE", help="list the tests that pass")
    parser.addoption("--omit-passed", type=Path, metavar="FILE", help="leave out those listed")


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("omit_passed"):
        passed = set(path.read_text().splitlines())
        passed -= {item.nodeid for item in items if item.get_closest_marker("surroundings")}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("write_passed"):
        passed, errors = (
            {report.nodeid for report in terminalreporter.stats.get(outcome, ())}
            for outcome in ("passed", "error")
        )
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{name}\n" for name in sorted(passed - errors)))
