"""The steps of each command, in a module named for it. Steps that commands share are in `pipeline.orchestration`."""
