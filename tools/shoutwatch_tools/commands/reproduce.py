"""`shoutwatch-tools reproduce`: rerun a paper's experiment."""

import argparse

from shoutwatch_tools.commands import reproduce_shout, reproduce_speakers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="PAPER", required=True)
    for name, module, summary in (
        ("shout", reproduce_shout, "shout detection in noise: Tables 1 and 2"),
        ("speakers", reproduce_speakers, "speaker verification on screams: Table V"),
    ):
        paper_parser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(paper_parser)
        paper_parser.set_defaults(experiment=module.run)


def run(args: argparse.Namespace) -> int:
    return int(args.experiment(args))
