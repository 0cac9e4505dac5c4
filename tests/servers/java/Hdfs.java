import java.io.File;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;

/** One NameNode and one DataNode on loopback. A second start finds the files of the first. */
public class Hdfs {
  public static void main(String[] arguments) throws Exception {
    File folder = new File(arguments[1], "dfs");
    Configuration settings = new Configuration();
    settings.set("dfs.blocksize", "1m");
    settings.set("dfs.namenode.safemode.extension", "0");
    MiniDFSCluster cluster = new MiniDFSCluster.Builder(settings, folder)
        .nameNodePort(Integer.parseInt(arguments[0]))
        .format(!folder.exists())
        .build();
    cluster.waitActive();
    System.out.println("HTTP " + cluster.getNameNode().getHttpAddress().getPort());
    System.out.println("READY");
    Thread.currentThread().join();
  }
}
