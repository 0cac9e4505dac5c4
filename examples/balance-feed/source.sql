CREATE TABLE accounts (id int PRIMARY KEY, balance numeric(12,2), last_login timestamptz, pin text);
INSERT INTO accounts VALUES (1, 100, now(), '4711');
