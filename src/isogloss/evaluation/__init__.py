"""Using and judging two spaces that have been put into one."""
