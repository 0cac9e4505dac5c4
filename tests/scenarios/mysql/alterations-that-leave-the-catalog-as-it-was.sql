-- about: A column that is dropped and added again, or a default that is changed after it filled rows, changes values while the catalog shows nothing of it.
-- expect: equal
-- setup
CREATE TABLE coupon (id int PRIMARY KEY, uses int DEFAULT 0);
CREATE TABLE voucher (id int PRIMARY KEY);
CREATE TABLE blue (id int PRIMARY KEY);
CREATE TABLE green (id int PRIMARY KEY);
INSERT INTO coupon VALUES (1, 5);
INSERT INTO voucher VALUES (1);
INSERT INTO blue VALUES (1);
INSERT INTO green VALUES (2);
-- changes
ALTER TABLE coupon DROP COLUMN uses;
ALTER TABLE coupon ADD COLUMN uses int DEFAULT 0;
ALTER TABLE voucher ADD COLUMN worth int DEFAULT 1;
ALTER TABLE voucher ALTER COLUMN worth SET DEFAULT 2;
/* a swap */ RENAME TABLE blue TO spare, green TO blue, spare TO green;
-- changes
DROP TABLE blue;
CREATE TABLE blue (id int PRIMARY KEY) SELECT id + 10 AS id FROM green;
