"""An agent of an experiment played in rounds."""
