"""Writing Python source for live objects: imports, copies of definitions, and data files."""
