"""The program between passes: graphs, sizes, operators, segments and the schedule."""
