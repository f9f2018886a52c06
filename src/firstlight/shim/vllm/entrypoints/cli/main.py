"""`python -m vllm.entrypoints.cli.main`"""

from firstlight.entrypoints.cli import script

if __name__ == "__main__":
    script()
