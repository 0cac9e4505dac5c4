import com.ibm.as400.access.*;
import java.io.*;
import java.math.BigDecimal;
import java.util.HexFormat;

/** Answers each line of standard input with IBM's own conversion, in hexadecimal. It connects to nothing. */
public class Oracle {
    public static void main(String[] arguments) throws IOException {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            var words = line.split(" ");
            int size = Integer.parseInt(words[1]), second = Integer.parseInt(words[2]);
            byte[] answer = switch (words[0]) {
                case "packed" -> new AS400PackedDecimal(size, second).toBytes(new BigDecimal(words[3]));
                case "zoned" -> new AS400ZonedDecimal(size, second).toBytes(new BigDecimal(words[3]));
                default -> new CharConverter(second).byteArrayToString(HexFormat.of().parseHex(words[3])).getBytes("UTF-8");
            };
            System.out.println(HexFormat.of().formatHex(answer));
        }
    }
}
