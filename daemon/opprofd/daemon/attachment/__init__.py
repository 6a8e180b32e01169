"""One job being profiled: its schedule, its CPU budget, and cutting and publishing its windows."""
