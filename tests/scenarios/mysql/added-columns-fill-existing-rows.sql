-- about: A new column gives existing rows its default without a row event, also when it is added in the middle.
-- expect: equal
-- setup
CREATE TABLE parcel (id int PRIMARY KEY, weight int);
INSERT INTO parcel VALUES (1, 10), (2, 20);
-- changes
INSERT INTO parcel VALUES (3, 30);
ALTER TABLE parcel ADD COLUMN depot varchar(10) NOT NULL DEFAULT 'NULL' AFTER id, ADD fee decimal(5,2) DEFAULT 1.5, ADD note text;
UPDATE parcel SET depot = 'north' WHERE id = 2;
-- changes
CREATE INDEX by_weight ON parcel (weight);
ALTER TABLE parcel ADD INDEX (depot, fee), ALGORITHM = INPLACE;
CREATE TABLE IF NOT EXISTS parcel (id int);
OPTIMIZE TABLE parcel;
DELETE FROM parcel WHERE id = 1;
