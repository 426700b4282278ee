"""cuFile's best-known clients, as programs that check their data and print their rates as JSON."""
