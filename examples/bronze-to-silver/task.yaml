# Raw rows land in bronze. In the same transaction, the rows of that cycle alone are cleaned into silver.
name: bronze-to-silver
source: ${SOURCE_URL}
tables: [public.customers]
target:
  url: duckdb:///warehouse.duckdb
  schema: bronze
  mode: soft_delete            # a deleted row stays, marked, so that the steps see the delete
  cycle_column: _cycle_id
  after_cycle:
    - sql: create schema if not exists silver
    - sql: create table if not exists silver.customers (id integer, name text, phone text)
    - sql: delete from silver.customers where id in (select id from bronze.customers where _cycle_id = :cycle_id)
    - sql: |
        insert into silver.customers
        select id,
               array_to_string([upper(word[1]) || lower(word[2:]) for word in regexp_extract_all(name, '\S+')], ' '),
               nullif(regexp_replace(phone, '[^0-9]', '', 'g'), '')
        from bronze.customers
        where _cycle_id = :cycle_id and not _deleted
