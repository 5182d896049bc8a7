"""Train standard, PGD and TRADES models, and tabulate their Linf, L2 and L1 robust accuracy.

Repeating the command resumes an interrupted run. `pdflatex paper && bibtex paper && pdflatex paper`
in --out typesets the table and the methods paragraph.
"""

import argparse
import itertools
from pathlib import Path

import jaxadv as ja

ADVERSARIES = {"Standard": "none", "PGD": "pgd", "TRADES": "trades"}
THREATS = [ja.Linf(8 / 255), ja.L2(0.5), ja.L1(12)]
LATEX_DOCUMENT = r"""\documentclass{article}
\usepackage{booktabs}
\begin{document}
\input{methods}
\begin{center}\input{table}\end{center}
\bibliographystyle{plain}
\bibliography{methods}
\end{document}
"""


def main():
    """Train and evaluate the three models, and write the LaTeX files to --out."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a name or path with both splits")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--train-images", type=int, help="the number of images (default: all)")
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--attack-steps", type=int, default=5, help="PGD steps in training")
    parser.add_argument("--pgd", type=int, metavar="STEPS", help="evaluate with PGD, not auto")
    args = parser.parse_args()

    ja.split_cpu()  # required if this script runs outside the `experiments` package
    training_set = ja.load_dataset(args.data, split="train").some(args.train_images)
    models = {}
    for name, adversary in ADVERSARIES.items():
        print(f"Training {name}", flush=True)
        recipe = ja.Recipe(
            epochs=args.epochs,
            batch_size=args.batch_size,
            width=args.width,
            adversary=adversary,
            attack_steps=args.attack_steps,
        )
        models[name] = ja.train(training_set, args.out / "models" / name.lower(), recipe)

    comparison = ja.compare(
        models,
        ja.load_dataset(args.data).some(args.test_images),
        THREATS,
        attack=args.pgd and ja.pgd(args.pgd),
        allow_chance=True,  # a model trained for few steps may have chance-level accuracy
        out=args.out / "evaluations",
    )
    comparison.write_table(args.out / "table.tex")
    comparison.write_methods(args.out / "methods.tex")
    (args.out / "paper.tex").write_text(LATEX_DOCUMENT)
    for row in comparison.table():
        print(*(cell.rjust(12) for cell in row))
    for pair in itertools.combinations(models, 2):
        try:
            print(*pair, comparison.test(*pair))
        except ja.InputError as error:  # `comparison.test` raises if a run is inconclusive
            print(*pair, error)


if __name__ == "__main__":
    main()
