"""The recipe's tables for language models and their methods. They import no model library."""
