"""The acot CLI. Each command parses its options, lazily imports and calls the library, and prints."""
