"""Where local files go."""

import os
from pathlib import Path

import platformdirs


def root() -> Path:
    return Path(os.environ.get("TAILRACE_HOME") or platformdirs.user_state_dir("tailrace"))
