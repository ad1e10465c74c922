"""From the runs in a folder to a verdict, tables and figures."""
