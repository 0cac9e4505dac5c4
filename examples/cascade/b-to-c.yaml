# B's log holds what the first task applied. Its control tables are never replicated.
source: ${B_URL}
target: ${C_URL}
