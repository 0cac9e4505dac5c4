import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tailrace.model.connector import Connector, Options
from tailrace.model.reach import Reach, UrlKind

_RESERVED = {
    "acks",
    "auto.offset.reset",
    "bootstrap.servers",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "isolation.level",
    "metadata.broker.list",
    "request.required.acks",
    "transactional.id",
}

_Setting = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]


class KafkaOptions(Options):
    format: Literal["json", "avro"] = "json"
    schema_registry: str | None = None
    topic: str = "{task}.{schema}.{table}"
    partitions: int | None = Field(None, ge=1, le=100_000)
    """Of the topics that the task creates. By default the broker's `num.partitions`."""
    replicas: int | None = Field(None, ge=1, le=100)
    """Of the topics that the task creates. By default the broker's `default.replication.factor`."""
    iam_region: str | None = Field(None, pattern=r"^[a-z]+(-[a-z]+)+-[0-9]+$")
    """The AWS region of an Amazon MSK cluster, to sign in to it by IAM with this machine's AWS credentials."""
    json_schemas: bool = False
    """Wraps JSON in `schema` and `payload`, as Kafka Connect's `schemas.enable` does."""
    decimals: Literal["precise", "string"] = "precise"
    tombstones: bool = True
    truncates: bool = True
    options: dict[str, _Setting] = Field(default_factory=dict)
    """librdkafka's settings; after `schema.registry.`, those of the registry's client."""

    @field_validator("topic")
    @classmethod
    def _legal_topic(cls, template: str) -> str:
        if not re.fullmatch(r"([A-Za-z0-9._-]|\{(task|schema|table)\})+", template):
            raise ValueError("use letters, digits, '.', '_', '-', {task}, {schema} and {table}")
        return template

    @field_validator("options")
    @classmethod
    def _not_reserved(cls, options: dict[str, str]) -> dict[str, str]:
        if taken := sorted(name for name in options if name.removeprefix("topic.") in _RESERVED):
            raise ValueError(f"Tailrace sets {taken[0]} itself, to deliver exactly once; remove it")
        return options

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        if self.format == "avro" and not self.schema_registry:
            raise ValueError("`format: avro` needs `schema_registry`, the registry's URL")
        if self.format == "json" and self.schema_registry:
            raise ValueError("`schema_registry` is for `format: avro`")
        if self.format == "avro" and self.json_schemas:
            raise ValueError("`json_schemas` is for `format: json`")
        return self

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        others = sorted(name for name in self.options if name.startswith("sasl.") or name == "security.protocol")
        if self.iam_region and others:
            raise ValueError(f"`iam_region` sets up TLS and the sign-in itself; remove {others[0]} from `options`")
        return self


CONNECTOR = Connector(
    title="Kafka",
    factory="tailrace.targets.kafka.target:KafkaTarget",
    method="Debezium's messages, as JSON or Avro",
    guarantee="exactly once to read_committed consumers: messages and position in one transaction",
    tested_against=(
        "real Apache Kafka 4.4 (three brokers, with ACLs and SCRAM), Debezium 3.6, Flink 2.2, "
        "Kafka Connect's converters and Apicurio Registry 2.3; "
        "our own simulators of Confluent's registry, of OAuth and of Amazon MSK's sign-in"
    ),
    extra="kafka",
    options=KafkaOptions,
    reach=Reach(
        UrlKind.SERVER,
        harmless=(
            "topic",
            "security.protocol",
            "sasl.mechanism",
            "sasl.mechanisms",
            "sasl.username",
            "sasl.password",
            "client.id",
            "compression.type",
            "linger.ms",
            "batch.size",
            "message.max.bytes",
            "delivery.timeout.ms",
            "schema.registry.basic.auth.user.info",
            "schema.registry.bearer.auth.token",
            "schema.registry.bearer.auth.client.id",
            "schema.registry.bearer.auth.client.secret",
            "schema.registry.bearer.auth.scope",
            "schema.registry.bearer.auth.logical.cluster",
            "schema.registry.bearer.auth.identity.pool.id",
        ),
        files=("*.location", "*.file"),
        places=("schema_registry", "schema.registry.bearer.auth.issuer.endpoint.url"),
    ),
)
