"""Work on each row before and after the graph. Importing this lets every step be unpacked."""
