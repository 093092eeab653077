"""The planner's inputs (footprints, device budgets and options) and its output, the plan."""
