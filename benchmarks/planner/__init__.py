"""The planner beside omnimalloc and MXNet."""
