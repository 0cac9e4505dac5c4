import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DriverManager;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hive.metastore.IHMSHandler;
import org.apache.hadoop.hive.metastore.TUGIBasedProcessor;
import org.apache.hadoop.hive.metastore.conf.MetastoreConf;
import org.apache.hadoop.hive.metastore.security.TUGIContainingTransport;
import org.apache.thrift.server.TThreadPoolServer;
import org.apache.thrift.transport.TServerSocket;

/** Hive's metastore on loopback, with its default settings and its own schema in Derby. */
public class HiveMetastore {
  public static void main(String[] arguments) throws Exception {
    String database = "jdbc:derby:memory:metastore;create=true";
    try (Connection connection = DriverManager.getConnection(database)) {
      String script = Files.readString(Path.of(arguments[1], "schema.sql")).replaceAll("--.*", "");
      for (String statement : script.split(";")) {
        if (!statement.isBlank()) {
          connection.createStatement().execute(statement);
        }
      }
    }
    Configuration settings = MetastoreConf.newMetastoreConf();
    settings.set("javax.jdo.option.ConnectionURL", database);
    settings.set("metastore.warehouse.dir", "file://" + arguments[1] + "/warehouse");
    settings.set("metastore.warehouse.external.dir", "file://" + arguments[1] + "/external");
    // The defaults of these two name classes of Hive's query engine.
    settings.set("metastore.expression.proxy", "org.apache.hadoop.hive.metastore.DefaultPartitionExpressionProxy");
    settings.set("metastore.task.threads.always", "org.apache.hadoop.hive.metastore.events.EventCleanerTask");

    // Each release has its own names for these two classes.
    Object plain = hiveClass("handler").getConstructor(String.class, Configuration.class).newInstance("tests", settings);
    var handler = (IHMSHandler) hiveClass("proxy")
        .getMethod("getProxy", Configuration.class, IHMSHandler.class, boolean.class)
        .invoke(null, settings, plain, false);
    var address = new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(arguments[0]));
    var options = new TThreadPoolServer.Args(new TServerSocket(address));
    options.transportFactory(new TUGIContainingTransport.Factory());
    var server = new TThreadPoolServer(options.processor(new TUGIBasedProcessor<>(handler)));
    System.out.println("READY");
    server.serve();
  }

  private static Class<?> hiveClass(String variable) throws ClassNotFoundException {
    return Class.forName("org.apache.hadoop.hive.metastore." + System.getenv(variable));
  }
}
