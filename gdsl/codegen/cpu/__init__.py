"""The CPU back end: rows in vector registers, and loops over memory for rows too wide for them."""
