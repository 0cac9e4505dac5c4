"""A real broker with two classes of our own, which stand in for what Amazon MSK Serverless adds to Kafka."""

import subprocess

from tests.servers.kafka import KafkaServer, class_path

REGION = "eu-west-1"
ACCESS_KEY = "AKIATAILRACETESTING0"
SECRET_KEY = "not-a-real-secret-key"
_TOKENS = """
import java.net.URI;
import java.nio.file.*;
import java.security.MessageDigest;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.*;

/** Accepts a URL that is signed by AWS's Signature Version 4 with our one key, until it expires. */
public class Tokens implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
        implements OAuthBearerToken {}

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}

    public void handle(Callback[] callbacks) {
        if (callbacks[0] instanceof OAuthBearerValidatorCallback callback) {
            try {
                callback.token(validate(callback.tokenValue()));
            } catch (Exception error) {
                callback.error("invalid_token", null, null);
            }
        }
    }

    static Token validate(String token) throws Exception {
        var url = URI.create(new String(Base64.getUrlDecoder().decode(token)));
        var query = new TreeMap<String, String>();
        for (var pair : url.getRawQuery().split("&")) query.put(pair.split("=")[0], pair.split("=")[1]);
        var signature = query.remove("X-Amz-Signature");
        query.remove("User-Agent");
        var canonical = new StringJoiner("&");
        query.forEach((name, value) -> canonical.add(name + "=" + value));
        var time = query.get("X-Amz-Date");
        var scope = time.substring(0, 8) + "/REGION/kafka-cluster/aws4_request";
        var request = "GET\\n/\\n" + canonical + "\\nhost:" + url.getHost() + "\\n\\nhost\\n" + digest("");
        var key = "AWS4SECRET_KEY".getBytes();
        for (var part : scope.split("/")) key = sign(key, part);
        var expected = sign(key, "AWS4-HMAC-SHA256\\n" + time + "\\n" + scope + "\\n" + digest(request));
        var format = DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX");
        long start = OffsetDateTime.parse(time, format).toInstant().toEpochMilli();
        long end = start + 1000 * Long.parseLong(query.get("X-Amz-Expires"));
        if (!HexFormat.of().formatHex(expected).equals(signature) || end < System.currentTimeMillis()) {
            throw new SecurityException();
        }
        Files.writeString(Path.of("expiries"), end + "\\n", StandardOpenOption.APPEND);
        return new Token(token, Set.of(), end, "tailrace", start);
    }

    static String digest(String text) throws Exception {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes()));
    }

    static byte[] sign(byte[] key, String text) throws Exception {
        var mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes());
    }
}
""".replace("REGION", REGION).replace("SECRET_KEY", SECRET_KEY)
_POLICY = """
import java.util.*;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses the settings of a topic that a serverless cluster keeps to itself. */
public class Policy implements CreateTopicPolicy {
    public void configure(Map<String, ?> settings) {}

    public void close() {}

    public void validate(RequestMetadata topic) {
        if (topic.topic().startsWith("__")) return;
        var allowed = Set.of("cleanup.policy", "max.message.bytes", "retention.bytes", "retention.ms");
        if (!allowed.containsAll(topic.configs().keySet())) throw new PolicyViolationException("Not editable");
    }
}
"""
_SETTINGS = {
    "sasl.enabled.mechanisms": "OAUTHBEARER",
    "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
        "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";'
    ),
    "listener.name.sasl_ssl.oauthbearer.sasl.server.callback.handler.class": "Tokens",
    # With this set, a session also ends when its token does.
    "connections.max.reauth.ms": 3_600_000,
    "create.topic.policy.class.name": "Policy",
}


class IamKafkaServer(KafkaServer):
    def __init__(self):
        super().__init__(settings=_SETTINGS)

    def initialise(self):
        sources = [self.write_file("Tokens.java", _TOKENS), self.write_file("Policy.java", _POLICY)]
        subprocess.run(["javac", "-proc:none", "-cp", class_path(), *sources], check=True, umask=0o022)
        self.write_file("expiries", "")
        super().initialise()

    def expiries(self):
        """Of the token of each sign-in that was accepted, in seconds since 1970."""
        return [int(line) / 1000 for line in (self.folder / "expiries").read_text().split()]
