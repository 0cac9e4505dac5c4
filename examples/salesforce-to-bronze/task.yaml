# Accounts land in bronze as Salesforce has them. In the same transaction, that cycle's rows are cleaned into silver.
name: salesforce-to-bronze
source:
  url: ${SOURCE_URL}           # salesforce://acme.my.salesforce.com
  client_id: ${CLIENT_ID}
  client_secret: ${CLIENT_SECRET}
  objects: [Account]
  poll: 5m
target:
  url: duckdb:///warehouse.duckdb
  schema: bronze
  mode: soft_delete            # a deleted record stays, marked, so that the steps see the delete
  cycle_column: _cycle_id
  after_cycle:
    - sql: create schema if not exists silver
    - sql: create table if not exists silver.accounts (id text, name text, phone text)
    - sql: delete from silver.accounts where id in (select Id from bronze.Account where _cycle_id = :cycle_id)
    - sql: |
        insert into silver.accounts
        select Id, trim(Name), nullif(regexp_replace(Phone, '[^0-9]', '', 'g'), '')
        from bronze.Account
        where _cycle_id = :cycle_id and not _deleted
