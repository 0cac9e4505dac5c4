CREATE TABLE customers (id int PRIMARY KEY, name text, phone text);
INSERT INTO customers VALUES (1, '  ada   LOVELACE ', '+44 (20) 7946-0001'), (2, 'alan turing', 'none');
