"""Test a model against the requirements that a user states, with the results of other commands."""
