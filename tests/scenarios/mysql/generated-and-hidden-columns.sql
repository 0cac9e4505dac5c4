-- about: Generated and invisible columns are in the log among the others, and a unique key stands in for a missing primary key.
-- expect: equal
-- setup
CREATE TABLE tile (code int NOT NULL UNIQUE, side int, area int AS (side * side) VIRTUAL, edge int AS (4 * side) STORED, secret int INVISIBLE);
CREATE TABLE chip (side int, area int AS (side * side) VIRTUAL);
CREATE TABLE `odd ``name` (`a b` int PRIMARY KEY, `Ünï` int);
INSERT INTO tile (code, side, secret) VALUES (1, 2, 7), (2, 3, 8);
INSERT INTO chip (side) VALUES (2), (2), (3);
INSERT INTO `odd ``name` VALUES (1, 1);
-- changes
UPDATE tile SET side = 5 WHERE code = 1;
UPDATE tile SET code = 20, secret = 9 WHERE code = 2;
INSERT INTO tile (code, side) VALUES (3, NULL);
UPDATE chip SET side = 4 WHERE side = 2 LIMIT 1;
DELETE FROM chip WHERE side = 3;
TRUNCATE TABLE `odd ``name`;
INSERT INTO `odd ``name` VALUES (2, 2);
