"""Tables as people save them: from bytes to columns of ids, numbers and text."""
