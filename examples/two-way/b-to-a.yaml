source:
  url: ${B_URL}
  prepare: auto                # conflicts are found by whole before images
target:
  url: ${A_URL}
  on_conflict: {latest: updated_at}
