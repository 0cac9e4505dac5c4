from tailrace.model.connector import Connector

CONNECTOR = Connector(
    title="PostgreSQL",
    factory="tailrace.sources.postgres.source:PostgresSource",
    method="logical replication (pgoutput)",
    guarantee="every committed change, in commit order",
    tested_against="real PostgreSQL 14, 15 and 18",
)
