BEGIN TRANSACTION;
CREATE TABLE accounts (id INTEGER PRIMARY KEY, owner TEXT, balance REAL);
INSERT INTO "accounts" VALUES(1,'ann',1.5);
INSERT INTO "accounts" VALUES(2,'zoe',NULL);
INSERT INTO "accounts" VALUES(3,'cy',7.0);
CREATE TABLE tailrace_shop_8d9001d3_changes (seq INTEGER PRIMARY KEY, proof DEFAULT (random() & 2147483647), at DEFAULT (julianday('now')), layout, op, c0, c1, c2);
INSERT INTO "tailrace_shop_8d9001d3_changes" VALUES(179822254040404808,523342113,2.46140026089924760172e+06,1,1,3,'cy',7.0);
INSERT INTO "tailrace_shop_8d9001d3_changes" VALUES(179822254040404809,1252541527,2.46140026090980321171e+06,1,100,2,'bo',NULL);
INSERT INTO "tailrace_shop_8d9001d3_changes" VALUES(179822254040404810,542390741,2.46140026090980321171e+06,1,2,2,'zoe',NULL);
CREATE TABLE tailrace_shop_8d9001d3_displaced (seq INTEGER PRIMARY KEY, at DEFAULT (julianday('now')), layout, place, c0, c1, c2);
CREATE TABLE tailrace_shop_8d9001d3_format(version);
INSERT INTO "tailrace_shop_8d9001d3_format" VALUES(1);
CREATE TABLE tailrace_shop_8d9001d3_layouts (id INTEGER PRIMARY KEY, name, layout, odd_key);
INSERT INTO "tailrace_shop_8d9001d3_layouts" VALUES(1,'accounts','{"table":"accounts","signature":"5777ad3c0b67973b","names":["id","owner","balance"],"logged":[{"name":"id","type":{"kind":"int","precision":64,"scale":null,"element":null,"native":null},"nullable":false,"id":null,"may_be_missing":false},{"name":"owner","type":{"kind":"text","precision":null,"scale":null,"element":null,"native":null},"nullable":true,"id":null,"may_be_missing":false},{"name":"balance","type":{"kind":"float","precision":64,"scale":null,"element":null,"native":null},"nullable":true,"id":null,"may_be_missing":false}],"key":["id"],"since":179822254029197129}',0);
CREATE TRIGGER tailrace_shop_8d9001d3_1_before_insert BEFORE INSERT ON "accounts" BEGIN
  DELETE FROM tailrace_shop_8d9001d3_displaced WHERE at <> julianday('now') OR (layout = 1 AND seq <= (SELECT seq FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 ORDER BY seq DESC LIMIT 1 OFFSET 64));
  INSERT INTO tailrace_shop_8d9001d3_displaced (layout, place, c0, c1, c2) SELECT 1, tailrace_row."id", tailrace_row."id", tailrace_row."owner", tailrace_row."balance" FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = NEW."id" AND 1;
END;
CREATE TRIGGER tailrace_shop_8d9001d3_1_before_update BEFORE UPDATE ON "accounts" BEGIN
  DELETE FROM tailrace_shop_8d9001d3_displaced WHERE at <> julianday('now') OR (layout = 1 AND seq <= (SELECT seq FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 ORDER BY seq DESC LIMIT 1 OFFSET 64));
  INSERT INTO tailrace_shop_8d9001d3_displaced (layout, place, c0, c1, c2) SELECT 1, tailrace_row."id", tailrace_row."id", tailrace_row."owner", tailrace_row."balance" FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = NEW."id" AND NOT (tailrace_row."id" = OLD."id");
  DELETE FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 AND OLD."id" = tailrace_shop_8d9001d3_displaced.place AND NOT (NEW."id" = OLD."id");
END;
CREATE TRIGGER tailrace_shop_8d9001d3_1_before_delete BEFORE DELETE ON "accounts" BEGIN
  DELETE FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 AND OLD."id" = tailrace_shop_8d9001d3_displaced.place;
END;
CREATE TRIGGER tailrace_shop_8d9001d3_1_after_insert AFTER INSERT ON "accounts" BEGIN
  INSERT INTO tailrace_shop_8d9001d3_changes (layout, op, c0, c1, c2) SELECT 1, 3, c0, c1, c2 FROM (SELECT DISTINCT place, c0, c1, c2 FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 AND 1 AND (NEW."id" = tailrace_shop_8d9001d3_displaced.place OR NOT EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = tailrace_shop_8d9001d3_displaced.place)));
  DELETE FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 AND 1 AND (NEW."id" = tailrace_shop_8d9001d3_displaced.place OR NOT EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = tailrace_shop_8d9001d3_displaced.place));
  INSERT INTO tailrace_shop_8d9001d3_changes (layout, op, c0, c1, c2) VALUES (1, CASE WHEN EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = NEW."id" AND (tailrace_row."id" COLLATE BINARY, tailrace_row."owner" COLLATE BINARY, tailrace_row."balance" COLLATE BINARY) IS (NEW."id", NEW."owner", NEW."balance")) THEN 1 ELSE 5 END, NEW."id", NEW."owner", NEW."balance");
END;
CREATE TRIGGER tailrace_shop_8d9001d3_1_after_update AFTER UPDATE ON "accounts" BEGIN
  INSERT INTO tailrace_shop_8d9001d3_changes (layout, op, c0, c1, c2) SELECT 1, 3, c0, c1, c2 FROM (SELECT DISTINCT place, c0, c1, c2 FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 AND NOT (OLD."id" = tailrace_shop_8d9001d3_displaced.place) AND (NEW."id" = tailrace_shop_8d9001d3_displaced.place OR NOT EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = tailrace_shop_8d9001d3_displaced.place)));
  DELETE FROM tailrace_shop_8d9001d3_displaced WHERE layout = 1 AND NOT (OLD."id" = tailrace_shop_8d9001d3_displaced.place) AND (NEW."id" = tailrace_shop_8d9001d3_displaced.place OR NOT EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = tailrace_shop_8d9001d3_displaced.place));
  UPDATE tailrace_shop_8d9001d3_displaced SET (place, c0, c1, c2) = (NEW."id", NEW."id", NEW."owner", NEW."balance") WHERE layout = 1 AND OLD."id" = tailrace_shop_8d9001d3_displaced.place;
  INSERT INTO tailrace_shop_8d9001d3_changes (layout, op, c0, c1, c2) VALUES (1, 100, OLD."id", OLD."owner", OLD."balance");
  INSERT INTO tailrace_shop_8d9001d3_changes (layout, op, c0, c1, c2) VALUES (1, CASE WHEN EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = NEW."id" AND (tailrace_row."id" COLLATE BINARY, tailrace_row."owner" COLLATE BINARY, tailrace_row."balance" COLLATE BINARY) IS (NEW."id", NEW."owner", NEW."balance")) AND (NEW."id" = OLD."id" OR NOT EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = OLD."id")) THEN 2 ELSE 5 END, NEW."id", NEW."owner", NEW."balance");
END;
CREATE TRIGGER tailrace_shop_8d9001d3_1_after_delete AFTER DELETE ON "accounts" BEGIN
  INSERT INTO tailrace_shop_8d9001d3_changes (layout, op, c0, c1, c2) VALUES (1, CASE WHEN NOT EXISTS (SELECT 1 FROM "accounts" AS tailrace_row WHERE tailrace_row."id" = OLD."id") THEN 3 ELSE 5 END, OLD."id", OLD."owner", OLD."balance");
END;
COMMIT;
