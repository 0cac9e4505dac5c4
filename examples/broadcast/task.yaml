# One read of the log feeds both targets. Each has its own position, so one that is slow or down holds no other.
name: broadcast
source: ${A_URL}
targets:
  replica: ${B_URL}
  analytics: duckdb:///analytics.duckdb
spool: {max: 20GB}
alerts:
  - {when: lag > 5m, notify: "${ALERT_URL}"}     # also fires when the spool is half full
