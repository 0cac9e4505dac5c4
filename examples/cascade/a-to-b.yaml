source: ${A_URL}
target: ${B_URL}
