"""The planner that the C library runs. The build leaves the library's files in trees/."""
