"""Apache Hive's standalone metastore."""

import shutil
from contextlib import closing, contextmanager

from tests.servers import maven
from tests.servers.hdfs import HADOOP_VERSION
from tests.servers.java_server import JavaServer
from tests.servers.process import LOOPBACK


class HiveMetastore(JavaServer):
    program = "HiveMetastore"
    release = "hive-standalone-metastore-server:4.0.1"
    schema = "4.0.0"
    handler = "HMSHandler"
    proxy = "HMSHandlerProxyFactory"

    def initialise(self):
        (self._home,) = maven.unpacked(f"org.apache.hive:{self.release}:tar.gz:bin").glob("apache-*")
        script = self._home / f"scripts/metastore/upgrade/derby/hive-schema-{self.schema}.derby.sql"
        shutil.copyfile(script, self.folder / "schema.sql")
        self.environment = {"handler": self.handler, "proxy": self.proxy}

    def class_path(self):
        # A Hadoop installation would bring these.
        hadoop = maven.class_path(
            f"org.apache.hadoop:hadoop-client-minicluster:{HADOOP_VERSION}",
            "commons-collections:commons-collections:3.2.2",
            "commons-io:commons-io:2.16.1",
            "org.apache.httpcomponents:httpclient:4.5.14",
            "javax.servlet:javax.servlet-api:3.1.0",
        )
        return f"{self._home}/lib/*:{hadoop}"

    def properties(self):
        """The target's `catalog`."""
        return {"type": "hive", "uri": f"thrift://{LOOPBACK}:{self.port}"}

    @contextmanager
    def client(self):
        """Thrift's own, since pyiceberg's catalog cannot read Hive 4."""
        from hive_metastore.ThriftHiveMetastore import Client
        from thrift.protocol.TBinaryProtocol import TBinaryProtocol
        from thrift.transport.TSocket import TSocket
        from thrift.transport.TTransport import TBufferedTransport

        with closing(TBufferedTransport(TSocket(LOOPBACK, self.port))) as transport:
            transport.open()
            yield Client(TBinaryProtocol(transport))

    def table(self, name):
        """Returns Hive's record of it, or None."""
        from hive_metastore.ttypes import GetTableRequest, NoSuchObjectException

        with self.client() as client:
            try:
                return client.get_table_req(GetTableRequest(*name)).table
            except NoSuchObjectException:
                return None

    def clear(self):
        with self.client() as client:
            for database in client.get_all_databases():
                for table in client.get_all_tables(database):
                    client.drop_table(database, table, False)


class Hive3Metastore(HiveMetastore):
    release = "hive-standalone-metastore:3.1.3"
    schema = "3.1.0"
    handler = "HiveMetaStore$HMSHandler"
    proxy = "RetryingHMSHandler"
