"""A module for each format of tensor file, and the table that chooses one."""
