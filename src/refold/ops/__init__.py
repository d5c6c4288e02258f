"""The mathematics of operators, as plain functions on IR values, for any front end."""
