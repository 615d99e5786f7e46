"""`shoutwatch-tools reproduce speakers`: Table V and Figure 8 of the scream paper."""

import argparse
from pathlib import Path

from shoutwatch.errors import UsageError
from shoutwatch_tools.commands.speakers import add_training_arguments, check_training_arguments
from shoutwatch_tools.evaluation.speakers import tables
from shoutwatch_tools.evaluation.speakers.scoring import CONDITIONS
from shoutwatch_tools.evaluation.speakers.trials import MULTI_STYLE
from shoutwatch_tools.reproduce import check_plot_path
from shoutwatch_tools.reproduce.speakers import experiment
from shoutwatch_tools.reproduce.speakers.plot import plot_divergences
from shoutwatch_tools.reproduce.speakers.recipe import UBM_COMPONENTS
from shoutwatch_tools.training.cepstra import FRONT_ENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="CORPUS",
        type=Path,
        help="holds train.csv, dev.csv and paper/voices.csv",
    )
    parser.add_argument(
        "--components",
        metavar="N",
        type=int,
        default=UBM_COMPONENTS,
        help="Gaussians in the paper's background model (default: %(default)s)",
    )
    parser.add_argument(
        "--plot",
        metavar="FILE.png",
        type=Path,
        default=Path("divergences.png"),
        help="the matrix of KL divergences (default: %(default)s)",
    )
    parser.add_argument(
        "--ours",
        action="store_true",
        help="also train and measure the product's recipe; needs torch, and rooms/{train,dev}",
    )
    add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_training_arguments(args)
    if args.components < 1:
        raise UsageError(f"--components must be at least 1, not {args.components}")
    check_plot_path(args.plot)
    corpus = experiment.read_corpus(args.directory)
    if args.ours:
        product_scores, thresholds = experiment.run_product_system(
            corpus, args.steps, args.seed, args.cache
        )
    systems = {
        name: experiment.run_paper_system(corpus, name, args.components) for name in FRONT_ENDS
    }
    if args.ours:
        systems |= {
            f"ours, {c}": [s for s in product_scores if s.condition == c] for c in CONDITIONS
        }
    print(f"Equal error rate, % (95% interval)\n\n{tables.format_error_table(systems)}")
    if args.ours:
        print(f"\nWith {tables.HOUSEHOLD_SIZE} people enrolled, % (95% interval)\n")
        print(tables.format_identification_table(product_scores, thresholds))
    if sources := sorted(
        {
            trial_round.source
            for trial_round in corpus.rounds
            if trial_round.enrollment_kind == MULTI_STYLE
        }
    ):
        plot_divergences(
            [experiment.compute_divergence_matrix(corpus, s) for s in sources], args.plot
        )
        print(f"\nKL divergences: {args.plot}")
    return 0
