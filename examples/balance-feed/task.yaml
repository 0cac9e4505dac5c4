# A row for every change of a balance, and none for the far more frequent logins.
name: balance-feed
source:
  url: ${SOURCE_URL}
  prepare: auto                # critical columns need whole before images
target:
  url: duckdb:///feed.duckdb
  mode: changes
tables:
  - name: public.accounts
    as: balances
    critical: [balance]
    exclude: [last_login, pin]
