"""An experiment as it is recorded: the study, the folder, resuming and reproducing."""
