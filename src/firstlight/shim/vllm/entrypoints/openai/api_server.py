"""`python -m vllm.entrypoints.openai.api_server`"""

import sys

from firstlight.cli.main import script

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    script()
