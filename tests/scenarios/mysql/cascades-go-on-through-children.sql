-- about: A cascade reaches grandchildren, a table's own rows, and a foreign key that was added a moment ago.
-- expect: equal
-- setup
CREATE TABLE country (id int PRIMARY KEY);
CREATE TABLE town (id int PRIMARY KEY, country_id int, FOREIGN KEY (country_id) REFERENCES country (id) ON DELETE CASCADE);
CREATE TABLE street (id int PRIMARY KEY, town_id int, FOREIGN KEY (town_id) REFERENCES town (id) ON DELETE SET NULL);
CREATE TABLE folder (id int PRIMARY KEY, parent int);
INSERT INTO country VALUES (1), (2);
INSERT INTO town VALUES (10, 1), (20, 2);
INSERT INTO street VALUES (100, 10), (200, 20);
INSERT INTO folder VALUES (1, NULL), (2, 1), (3, 2), (4, NULL);
-- changes
INSERT INTO street VALUES (101, 10);
DELETE FROM country WHERE id = 1;
INSERT INTO street VALUES (201, 20);
ALTER TABLE folder ADD FOREIGN KEY (parent) REFERENCES folder (id) ON DELETE CASCADE;
DELETE FROM folder WHERE id = 1;
