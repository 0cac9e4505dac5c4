-- Each backlog's last transaction inserts the highest id of one table, which marks its end.

CREATE PROCEDURE make_small_tables() LANGUAGE plpgsql AS $$
BEGIN
    FOR t IN 0 .. 199 LOOP
        EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY, amount numeric(12,2), note text)', t);
        EXECUTE format('INSERT INTO t%s SELECT g, g / 4.0, md5(g::text) FROM generate_series(1, 500) g', t);
    END LOOP;
END $$;

-- n changes, two to a transaction: an update in one table, and an insert into another.
CREATE PROCEDURE change_small_tables(n int) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', false);
    FOR i IN REVERSE n / 2 - 1 .. 0 LOOP
        EXECUTE format('UPDATE t%s SET amount = amount + 1 WHERE id = $1', (i * 7 + 3) % 200) USING 1 + i % 499;
        EXECUTE format('INSERT INTO t%s VALUES ($1, 0, md5($1::text))', i % 200) USING 500 + n - i;
        COMMIT;
    END LOOP;
END $$;

CREATE PROCEDURE make_wide(n int) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE (
        SELECT format('CREATE FUNCTION wide_rows(first int, last int) RETURNS TABLE (id int, %s) LANGUAGE sql AS %L',
                      string_agg(format('c%s %s', c, type), ', '),
                      format('SELECT g, %s FROM generate_series(first, last) g', string_agg(format(value, c), ', ')))
        FROM generate_series(1, 299) c JOIN (VALUES
            (0, 'int', 'g + %s'), (1, 'numeric', '((g + %s) / 8.0)::numeric(12,2)'), (2, 'text', '''v'' || g + %s'),
            (3, 'timestamptz', 'to_timestamp(1700000000 + g * 1.5 + %s)'), (4, 'bool', 'mod(g + %s, 3) = 0'),
            (5, 'date', 'date ''2020-01-01'' + mod(g + %s, 2000)')
        ) kinds (kind, type, value) ON kind = c % 6);
    CREATE TABLE wide AS SELECT * FROM wide_rows(1, n);
    ALTER TABLE wide ADD PRIMARY KEY (id);
END $$;

-- n changes, a hundred to a transaction: half updates of one column, and half inserts.
CREATE PROCEDURE change_wide(n int) LANGUAGE plpgsql AS $$
DECLARE top int := (SELECT max(id) FROM wide);
BEGIN
    FOR i IN 0 .. n / 100 - 1 LOOP
        UPDATE wide SET c6 = c6 + 1 WHERE id = ANY (ARRAY(SELECT 1 + (i * 50 + g) * 7919 % top FROM generate_series(1, 50) g));
        INSERT INTO wide SELECT * FROM wide_rows(top + i * 50 + 1, top + i * 50 + 50);
        COMMIT;
    END LOOP;
END $$;

-- n inserts of 100 kB that do not compress, each with an update that leaves another such value as it is.
CREATE PROCEDURE add_documents(n int) LANGUAGE plpgsql AS $$
DECLARE top int; letters text := (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 3200) g);
BEGIN
    CREATE TABLE IF NOT EXISTS documents (id int PRIMARY KEY, views int, body text);
    PERFORM set_config('synchronous_commit', 'off', false);
    top := (SELECT coalesce(max(id), 0) FROM documents);
    FOR i IN 1 .. n LOOP
        UPDATE documents SET views = views + 1 WHERE id = i;
        INSERT INTO documents VALUES (top + i, 0, i || letters);
        COMMIT;
    END LOOP;
END $$;
