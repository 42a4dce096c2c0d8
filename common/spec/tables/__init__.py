"""Tables, read as people save them."""
