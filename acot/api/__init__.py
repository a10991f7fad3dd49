"""The top-level functions and classes that `acot` exports. The commands call them."""
