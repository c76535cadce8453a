"""One job function per command. Each reads a shot, recomputes only the outdated steps, and saves the result."""
