"""An experiment as it is recorded: its study, its folder and their formats."""
