source: sqlite:///shop.db
target: duckdb:///replica.duckdb
tables:
  - name: main.accounts
    where: id < 100
    derive: {initial: "left(owner, 1)"}
