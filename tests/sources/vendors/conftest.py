from importlib import import_module
from pathlib import Path

import pytest

from tests.sources.vendors.simulator import FOLDER

_CLASSES = {"sqlserver": "SqlServer", "oracle": "Oracle", "db2": "Db2"}


@pytest.fixture
def simulate(tmp_path, monkeypatch, cleanup):
    """simulate(scheme): a database that the real driver's `connect` now leads to, here and in commands."""

    def make(scheme, **options):
        folder, module = tmp_path / "simulators", f"tests.sources.vendors.simulated_{scheme}"
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(f"import {module}\n{module}.install()\n")
        monkeypatch.setenv(FOLDER, str(folder))
        monkeypatch.setenv("PYTHONPATH", f"{folder}:{Path(__file__).parents[3]}")
        import_module(module).install(monkeypatch.setattr)
        return cleanup.enter_context(getattr(import_module(module), _CLASSES[scheme])(**options))

    return make


@pytest.fixture
def org(tmp_path, cleanup, monkeypatch):
    from tests.sources.vendors.simulated_salesforce import Org

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return cleanup.enter_context(Org(tmp_path))
