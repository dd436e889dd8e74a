"""Python objects in a recipe: classes, functions and rows that a program gives in place of a file."""
