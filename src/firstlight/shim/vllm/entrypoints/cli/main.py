"""`python -m vllm.entrypoints.cli.main`"""

from firstlight.cli.main import script

if __name__ == "__main__":
    script()
