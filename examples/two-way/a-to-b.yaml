source:
  url: ${A_URL}
  prepare: auto                # conflicts are found by whole before images
target:
  url: ${B_URL}
  on_conflict: {latest: updated_at}
