"""What a fleet task's own process says of how it ended."""

import logging

from tailrace.fleet.policy import Policy
from tailrace.fleet.runners import running
from tailrace.fleet.runners.folder import Folder


def test_an_unexpected_error_quotes_no_value(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("could not convert string to float: '078-05-1120'")

    monkeypatch.setattr(Policy, "parse", fail)
    path = tmp_path / "shop.yaml"
    path.touch()
    logger = logging.getLogger("tailrace")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    try:
        running.run(Policy(), path, "launch", lambda: None)
    finally:
        logger.handlers[0].close()
        logger.setLevel(level)
    folder = Folder(path)
    for said in (folder.record()["ended"]["error"], folder.log.read_text()):
        assert "Unexpected ValueError: could not convert" in said
        assert "078" not in said
