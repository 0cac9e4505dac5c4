"""Iceberg's own REST server, from its test jar. `iceberg_rest` is our simulator of what the clouds add to one."""

from tests.servers import maven
from tests.servers.hdfs import HADOOP_VERSION
from tests.servers.java_server import JavaServer
from tests.servers.process import LOOPBACK

_ICEBERG = "org.apache.iceberg:iceberg-core:1.12.0"


class IcebergRestServer(JavaServer):
    program = "IcebergRest"

    def class_path(self):
        return maven.class_path(
            _ICEBERG,
            f"{_ICEBERG}:tests",
            "org.eclipse.jetty.ee10:jetty-ee10-servlet:12.1.15",
            "org.xerial:sqlite-jdbc:3.50.3.0",
            f"org.apache.hadoop:hadoop-client-runtime:{HADOOP_VERSION}",
        )

    def properties(self):
        """The target's `catalog`."""
        return {"type": "rest", "uri": f"http://{LOOPBACK}:{self.port}"}

    def clear(self):
        from pyiceberg.catalog import load_catalog

        with load_catalog("default", **self.properties()) as catalog:
            for namespace in catalog.list_namespaces():
                for table in catalog.list_tables(namespace):
                    catalog.drop_table(table)
