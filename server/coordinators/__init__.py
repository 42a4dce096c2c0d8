"""One state machine for each kind of experiment, with no socket, disk or clock."""
