from firstlight.entrypoints.cli import script

script()
