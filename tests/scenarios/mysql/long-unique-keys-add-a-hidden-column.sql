-- about: A unique key on a long value is kept as a hash in a column that only the log shows.
-- expect: equal
-- only: mariadb
-- setup
CREATE TABLE link (id int PRIMARY KEY, address text, hits int, UNIQUE (address));
CREATE SEQUENCE link_ids;
INSERT INTO link VALUES (nextval(link_ids), 'first', 0);
-- changes
INSERT INTO link VALUES (nextval(link_ids), 'second', 0);
UPDATE link SET hits = 1;
