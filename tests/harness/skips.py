"""`--last-skipped`: after more has been installed, run only the tests that could not run before."""

import pytest

COMPILED_ONLY = "compiled, not run"  # which no package changes
_KEY = "tbekit/skipped"


class Skips:
    def __init__(self, config):
        self._config, self._skipped = config, set()

    def pytest_runtest_logreport(self, report):
        if report.skipped and COMPILED_ONLY not in str(report.longrepr):
            self._skipped.add(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport  # a whole module may be skipped

    def pytest_sessionfinish(self):
        if not hasattr(self._config, "workerinput") and hasattr(self._config, "cache"):
            self._config.cache.set(_KEY, sorted(self._skipped))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self._config.option.last_skipped:
            skipped = set(self._config.cache.get(_KEY, ()))
            items[:] = [item for item in items if {item.nodeid, item.parent.nodeid} & skipped]
