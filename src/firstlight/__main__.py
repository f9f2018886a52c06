from firstlight.cli.main import script

script()
