"""One decoder for every family, written against the operations of a back end."""
