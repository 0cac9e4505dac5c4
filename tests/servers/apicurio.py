"""Apicurio Registry, in memory. It is a real registry that has Confluent's API."""

import httpx

from tests.servers import maven
from tests.servers.process import LOOPBACK, Server

VERSION = "2.3.1.Final"


class Apicurio(Server):
    """Its mode starts as BACKWARD, which is Confluent's default. Its own is NONE."""

    def __init__(self):
        super().__init__()
        self.url = f"http://{LOOPBACK}:{self.port}/apis/ccompat/v6"

    def __enter__(self):
        super().__enter__()
        self.set_mode("BACKWARD")
        return self

    def command(self):
        folder = maven.unpacked(f"io.apicurio:apicurio-registry-app:{VERSION}:tar.gz:all")
        java = ["java", "-Xmx384m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
        settings = [f"-Dquarkus.http.host={LOOPBACK}", f"-Dquarkus.http.port={self.port}", "-Djava.io.tmpdir=."]
        return [*java, *settings, "-jar", folder / f"apicurio-registry-app-{VERSION}-runner.jar"]

    def is_ready(self):
        try:
            return httpx.get(f"{self.url}/subjects", timeout=60).is_success
        except httpx.TransportError:
            return False

    def set_mode(self, mode, subject=None):
        path = f"config/{subject}" if subject else "config"
        httpx.put(f"{self.url}/{path}", json={"compatibility": mode}, timeout=60).raise_for_status()

    def versions(self, subject):
        return httpx.get(f"{self.url}/subjects/{subject}/versions", timeout=60).raise_for_status().json()
