"""Hadoop's own NameNode and DataNode."""

import itertools
import re

from tests.servers import maven
from tests.servers.java_server import JavaServer
from tests.servers.process import LOOPBACK

HADOOP_VERSION = "3.5.0"


class HdfsServer(JavaServer):
    program = "Hdfs"

    def initialise(self):
        self._numbers = itertools.count(1)

    def class_path(self):
        # The mini cluster is meant for tests in Java, and uses their libraries.
        libraries = ("org.junit.jupiter:junit-jupiter-api:5.13.4", "org.mockito:mockito-core:4.11.0")
        return maven.class_path(f"org.apache.hadoop:hadoop-client-minicluster:{HADOOP_VERSION}", *libraries)

    @property
    def url(self):
        return f"hdfs://{LOOPBACK}:{self.port}"

    def web(self):
        """Returns a client of WebHDFS, which shares no code with the client that Tailrace uses."""
        import getpass

        from fsspec.implementations.webhdfs import WebHDFS

        port = int(re.findall(r"^HTTP (\d+)$", self.log, re.MULTILINE)[-1])
        return WebHDFS(LOOPBACK, port, user=getpass.getuser(), skip_instance_cache=True)

    def new_path(self):
        return f"/data/{next(self._numbers)}"
