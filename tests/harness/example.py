"""The examples, run from a copy so that their files land outside the checkout."""

import shutil
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def copy_example(name, folder):
    return Path(shutil.copytree(EXAMPLES / name, folder / name))
