"""The process of the drill's server: `python -m ...launcher SOCKET LAUNCH_FILE MODEL [options]`."""

import argparse
import os
import signal
import sys
import threading
from pathlib import Path

from vllm_safe_sampler import serve
from vllm_safe_sampler.check import options


def main() -> None:
    threading.Thread(target=_stop_with_the_drill, daemon=True).start()
    socket, launch_file, *sys.argv[1:] = sys.argv[1:]

    from vllm.entrypoints.cli import serve as vllm_serve

    class PrivateServe(vllm_serve.ServeSubcommand):
        """Acts after vLLM's parser, which knows config files and every spelling of an option."""

        def subparser_init(self, subparsers: argparse._SubParsersAction) -> argparse.ArgumentParser:
            self.parser: argparse.ArgumentParser = super().subparser_init(subparsers)
            self.parser.set_defaults(model=None)  # vLLM would download a default model.
            return self.parser

        def validate(self, args: argparse.Namespace) -> None:
            options.make_private(args, self.parser, socket).save(Path(launch_file))
            # This adds /collective_rpc, which no API key guards. So it is set only now.
            os.environ["VLLM_SERVER_DEV_MODE"] = "1"
            os.environ.pop("VLLM_API_KEY", None)
            super().validate(args)

    vllm_serve.ServeSubcommand = PrivateServe
    serve.main()


def _stop_with_the_drill() -> None:
    """Standard input is a pipe from the drill, which closes even if the drill is killed."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
