# The task's name goes into _origin, which joins the key. It reads and writes no row of another origin.
name: branch-a
source: ${A_URL}
target:
  url: ${C_URL}
  origin_column: _origin
