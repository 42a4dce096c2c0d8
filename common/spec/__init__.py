"""What the user asked for: options, tables, and the definition of an experiment that they give."""
