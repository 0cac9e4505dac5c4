import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.ee10.servlet.ServletHolder;
import org.eclipse.jetty.http.UriCompliance;
import org.eclipse.jetty.server.HttpConnectionFactory;
import org.eclipse.jetty.server.Server;

/** Iceberg's REST servlet on loopback, before its JDBC catalog. */
public class IcebergRest {
  public static void main(String[] arguments) throws Exception {
    Configuration hadoop = new Configuration();
    hadoop.set("fs.file.impl", "org.apache.hadoop.fs.RawLocalFileSystem");
    JdbcCatalog catalog = new JdbcCatalog();
    catalog.setConf(hadoop);
    catalog.initialize("tests", Map.of(
        "uri", "jdbc:sqlite:" + arguments[1] + "/catalog.db",
        "warehouse", "file://" + arguments[1] + "/warehouse",
        "jdbc.schema-version", "V1",
        "clients", "1"));

    ServletContextHandler context = new ServletContextHandler();
    context.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(catalog))), "/*");
    Server server = new Server(new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(arguments[0])));
    // A table's name may have a slash or a percent sign, which Jetty refuses by default even when it is quoted.
    server.getConnectors()[0].getConnectionFactory(HttpConnectionFactory.class)
        .getHttpConfiguration().setUriCompliance(UriCompliance.UNSAFE);
    context.getServletHandler().setDecodeAmbiguousURIs(true);
    server.setHandler(context);
    server.start();
    System.out.println("READY");
    server.join();
  }
}
