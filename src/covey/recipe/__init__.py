"""Recipes: typed settings, overrides and the shipped files."""
