"""What a planner knows and what it makes: a Problem, a Machine and a Plan. All are plain data."""
