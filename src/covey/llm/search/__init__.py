"""Search spaces: which numbers of a language model are trained, and how noise perturbs them."""
