"""Fetches Java libraries with Maven, which uses its own configuration to find them."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock

from tests.servers import programs

_PROJECT = """<project>
<modelVersion>4.0.0</modelVersion><groupId>tests</groupId><artifactId>peer</artifactId><version>1</version>
<dependencies>{dependencies}</dependencies>
</project>"""


def jar(coordinates):
    """Returns the path of one artifact, given as group:artifact:version, without what it depends on."""
    _, artifact, version = coordinates.split(":")
    folder = programs.cache_folder() / "jars"
    path = folder / f"{artifact}-{version}.jar"
    with FileLock(programs.cache_folder() / "maven.lock"):
        if not path.exists():
            partial = folder / "partial"
            _maven("dependency:copy", f"-Dartifact={coordinates}", f"-DoutputDirectory={partial}")
            (partial / path.name).replace(path)
    return path


def unpacked(coordinates):
    """Returns a folder with the content of an archive, given as group:artifact:version:packaging:classifier."""
    folder = programs.cache_folder() / "jars" / "-".join(coordinates.split(":")[1:3])
    complete = folder / ".complete"
    with FileLock(f"{folder}.lock"):
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            _maven("dependency:copy", f"-Dartifact={coordinates}", f"-DoutputDirectory={folder}")
            (archive,) = folder.iterdir()
            shutil.unpack_archive(archive, folder, filter="data")
            archive.unlink()
            complete.touch()
    return folder


def class_path(*artifacts, without=()):
    """Returns Java's class path for some artifacts and all that they need at run time, in Maven's order.

    An artifact is group:artifact:version, with :classifier after it if it has one. `without` names dependencies
    to leave out, as group:artifact, where either part may be `*`.
    """
    project = _PROJECT.format(dependencies="".join(_dependency(artifact, without) for artifact in artifacts))
    digest = hashlib.sha256(project.encode()).hexdigest()[:12]
    folder = programs.cache_folder() / "jars" / f"{artifacts[0].split(':')[1]}-{digest}"
    complete = folder / ".complete"
    if not complete.exists():
        with FileLock(programs.cache_folder() / "maven.lock"):
            if not complete.exists():  # Another worker may have fetched them while we waited.
                _fetch(project, folder)
                complete.touch()
    return (folder / "class-path").read_text()


def _dependency(artifact, without):
    exclusions = "".join(f"<exclusion>{_elements(name)}</exclusion>" for name in without)
    return f"<dependency>{_elements(artifact)}<exclusions>{exclusions}</exclusions></dependency>"


def _elements(coordinates):
    parts = zip(("groupId", "artifactId", "version", "classifier"), coordinates.split(":"), strict=False)
    return "".join(f"<{tag}>{text}</{tag}>" for tag, text in parts)


def _fetch(project, folder):
    """Copies the jars out of Maven's own folder, which a server's unprivileged user may not be able to enter."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "pom.xml").write_text(project)
    listing = folder / "class-path"
    _maven("--file", folder / "pom.xml", "dependency:build-classpath", f"-Dmdep.outputFile={listing}")
    copies = []
    # Jars of different groups can have the same name, so each copy is numbered.
    for number, original in enumerate(listing.read_text().strip().split(":")):
        copies.append(shutil.copyfile(original, f"{folder}/{number:03}-{Path(original).name}"))
    listing.write_text(":".join(copies))


def _maven(*arguments):
    if not shutil.which("mvn"):
        raise programs.NotInstallable("The tests need Java libraries. Put Maven on PATH, and they fetch them.")
    programs._install(["mvn", "--batch-mode", "--quiet", *arguments])
