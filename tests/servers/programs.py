"""Finds server programs, and installs those that are missing."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock


class NotInstallable(RuntimeError):
    """A server's programs are absent and could not be installed."""


def cache_folder():
    """Outside the checkout and the home folder, which a server's unprivileged user may not be able to enter."""
    folder = Path(os.environ.get("TAILRACE_TEST_CACHE", f"/var/tmp/tailrace-servers-{os.geteuid()}"))
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise NotInstallable(f"{folder} belongs to another user. Set TAILRACE_TEST_CACHE to a folder of your own.")
    folder.chmod(0o755)
    return folder


def installed(program, patterns=()):
    """The folders that hold `program`: from PATH, then from the absolute glob `patterns`, highest name first."""
    on_path = shutil.which(program)
    folders = [Path(on_path).resolve().parent] if on_path else []
    for pattern in patterns:
        folders += sorted(Path("/").glob(pattern.lstrip("/")), reverse=True)
    return [folder for folder in folders if (folder / program).exists()]


def find_or_install(find, *, conda, apt=None):
    """The folder that `find()` returns, after installing Debian's package if need be; else conda-forge's `bin`."""
    if folder := find():
        return folder
    if apt and os.geteuid() == 0 and shutil.which("apt-get"):
        try:
            _apt_install(apt, find)
        except NotInstallable as error:
            print(f"{error}\nTrying conda-forge instead.")
    return find() or conda_environment(conda) / "bin"


def debian_files(*packages):
    """A cached folder in which Debian's `packages` are unpacked. Installing them would start their services."""
    root = cache_folder() / "_".join(("debian", *packages))
    complete = root / ".complete"
    with FileLock(cache_folder() / "apt.lock"):
        if not complete.exists():
            if not shutil.which("apt-get"):
                raise NotInstallable(f"The tests take {' '.join(packages)} from Debian, and there is no apt-get here.")
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            root.chmod(0o755)
            if os.geteuid() == 0:
                _install(["apt-get", "update"])
            _install(["env", "--chdir", root, "apt-get", "download", *packages])
            for archive in list(root.glob("*.deb")):
                _install(["dpkg", "--extract", archive, root])
                archive.unlink()
            complete.touch()
    return root


def debian_libraries(package):
    """Installs the libraries that `package` needs, but not the package."""
    needs = subprocess.check_output(["apt-cache", "depends", package], text=True)
    libraries = re.findall(r"Depends: (lib\S+)", needs)
    status = ["dpkg", "--status", *libraries]
    _apt_install(" ".join(libraries), lambda: subprocess.run(status, capture_output=True).returncode == 0)


def conda_environment(*packages, options=()):
    """The prefix of a cached environment that holds `packages`."""
    prefix = cache_folder() / "_".join(packages).replace("=", "-")
    complete = prefix / ".complete"
    with FileLock(cache_folder() / "conda.lock"):
        if not complete.exists():
            if not shutil.which("micromamba"):
                raise NotInstallable(
                    f"The tests need {' '.join(packages)}. Install it, or put micromamba on PATH and they will."
                )
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--root-prefix", cache_folder() / "mamba"]
            _install([*create, "--prefix", prefix, "--override-channels", "-c", "conda-forge", *options, *packages])
            complete.touch()
    return prefix


def _apt_install(packages, find):
    with FileLock(cache_folder() / "apt.lock"):
        if not find():  # Another worker may have installed it while we waited.
            _install(["apt-get", "update"])
            _install(["apt-get", "install", "--yes", "--no-install-recommends", *packages.split()])


def _install(command):
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, umask=0o022)
    if done.returncode:
        raise NotInstallable(f"`{' '.join(map(str, command))}` failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
