"""How work is cut into parts for threads. The team itself is in include/docc_team.c."""
