"""The settings: their tree, their parsing, and migrations. Derived defaults are in `recipe/`."""
