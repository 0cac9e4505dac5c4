BEGIN TRANSACTION;
CREATE TABLE tailrace_audit (
	id INTEGER NOT NULL, 
	time TEXT NOT NULL, 
	who TEXT NOT NULL, 
	address TEXT NOT NULL, 
	action TEXT NOT NULL, 
	detail TEXT NOT NULL, 
	status INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "tailrace_audit" VALUES(1,'2026-12-25T16:58:35+00:00','$TAILRACE_TOKEN','127.0.0.1','PUT /api/v1/tasks/shop','created, revision 1',201);
INSERT INTO "tailrace_audit" VALUES(2,'2026-12-25T16:58:36+00:00','$TAILRACE_TOKEN','127.0.0.1','PUT /api/v1/tasks/held','created, revision 1',201);
INSERT INTO "tailrace_audit" VALUES(3,'2026-12-25T16:58:36+00:00','$TAILRACE_TOKEN','127.0.0.1','POST /api/v1/bulk/start?all=true','held, shop',200);
INSERT INTO "tailrace_audit" VALUES(4,'2026-12-25T16:58:37+00:00','$TAILRACE_TOKEN','127.0.0.1','POST /api/v1/tasks/held/verify','equal',200);
INSERT INTO "tailrace_audit" VALUES(5,'2026-12-25T16:58:37+00:00','$TAILRACE_TOKEN','127.0.0.1','POST /api/v1/tokens/prometheus','',201);
INSERT INTO "tailrace_audit" VALUES(6,'2026-12-25T16:58:37+00:00','$TAILRACE_TOKEN','127.0.0.1','POST /api/v1/bulk/stop?tag=db1','held',200);
INSERT INTO "tailrace_audit" VALUES(7,'2026-12-25T16:58:37+00:00','$TAILRACE_TOKEN','127.0.0.1','PUT /api/v1/tasks/held','changed, revision 2',200);
CREATE TABLE tailrace_catalog_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT tailrace_catalog_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "tailrace_catalog_version" VALUES('1');
CREATE TABLE tailrace_fleet (
	id TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "tailrace_fleet" VALUES('ec96614b83680101');
CREATE TABLE tailrace_tasks (
	name TEXT NOT NULL, 
	text TEXT NOT NULL, 
	shown TEXT NOT NULL, 
	summary JSON NOT NULL, 
	revision INTEGER NOT NULL, 
	wanted BOOLEAN NOT NULL, 
	holds JSON NOT NULL, 
	status JSON, 
	PRIMARY KEY (name)
);
INSERT INTO "tailrace_tasks" VALUES('shop','source: sqlite:////data/shop.db
target: duckdb:////data/shop.duckdb
','source: sqlite:////data/shop.db
target: duckdb:////data/shop.duckdb
','{"tags": [], "source": "sqlite:////data/shop.db", "targets": {"default": "duckdb:////data/shop.duckdb"}, "launch_digest": "4389a3163d9cd48a"}',1,1,'[]','{"name": "shop", "state": "stopped", "tags": [], "error": "", "pid": null, "position": "027EDAF77F2C4EAE-7F42DF3C", "spool_bytes": 0, "targets": {"default": {"position": "027EDAF77F2C4EAE-7F42DF3C", "source_committed_at": null, "lag_seconds": null, "cycle_id": 1, "error": "", "step_error": "", "tables": {"main.t": {"state": "streaming", "reason": "", "destination": "main.t", "counts": {"read": 2, "filtered": 0, "written": 2, "unmatched": 0, "quarantined": 0}, "loaded_rows": null, "estimated_rows": null}}}}, "tuning": [], "updated_at": "2026-12-25T16:58:37.935224Z", "format_version": 1}');
INSERT INTO "tailrace_tasks" VALUES('held','source: sqlite:////data/held.db
target:
  url: duckdb:////data/held.duckdb
  after_cycle:
  - webhook: https://orchestrator.example/a-stored-secret
tags:
- db1
','source: sqlite:////data/held.db
target:
  url: duckdb:////data/held.duckdb
  after_cycle:
  - webhook: "***"
tags:
- db1
','{"tags": ["db1"], "source": "sqlite:////data/held.db", "targets": {"default": "duckdb:////data/held.duckdb"}, "launch_digest": "f5b7b90f75f120d4"}',2,0,'["tag:db1"]','{"name": "held", "state": "stopped", "tags": ["db1"], "error": "", "pid": null, "position": "027EDAF77EB90729-08696B29", "spool_bytes": 0, "targets": {"default": {"position": "027EDAF77EB90729-08696B29", "source_committed_at": null, "lag_seconds": null, "cycle_id": 1, "error": "", "step_error": "", "tables": {"main.t": {"state": "streaming", "reason": "", "destination": "main.t", "counts": {"read": 2, "filtered": 0, "written": 2, "unmatched": 0, "quarantined": 0}, "loaded_rows": null, "estimated_rows": null}}}}, "tuning": [], "updated_at": "2026-12-25T16:58:37.520083Z", "format_version": 1}');
CREATE TABLE tailrace_tokens (
	name TEXT NOT NULL, 
	role TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	created_at TEXT NOT NULL, 
	PRIMARY KEY (name), 
	UNIQUE (digest)
);
INSERT INTO "tailrace_tokens" VALUES('prometheus','viewer','46dbfd71378b2e9740c12fc0583dfcee917b348f6547908f13487815a6fd886d','2026-12-25T16:58:37+00:00');
CREATE TABLE tailrace_verifications (
	id INTEGER NOT NULL, 
	task TEXT NOT NULL, 
	report JSON NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "tailrace_verifications" VALUES(1,'held','{"task": "held", "source": "sqlite:/data/held.db", "started_at": "2026-12-25T16:58:37.104114Z", "finished_at": "2026-12-25T16:58:37.230341Z", "equal": true, "tables": [{"table": "main.t", "target": "default", "verdict": "equal", "reason": "", "destination": "main.t", "position": "027EDAF77EB90729-08696B29", "columns": ["id", "note"], "source_rows": 2, "target_rows": 2, "source_digest": "fa546b02163cc75a8bff4a9a6de0e1e0e81c95ad72c2dd10a6a9ad64e74ee8f9", "target_digest": "fa546b02163cc75a8bff4a9a6de0e1e0e81c95ad72c2dd10a6a9ad64e74ee8f9", "missing": 0, "extra": 0, "changed": 0, "differences": []}], "format_version": 1}');
CREATE INDEX ix_tailrace_verifications_task ON tailrace_verifications (task);
COMMIT;
