"""Each kernel's time against its floor: python benchmarks/kernels.py resnet18"""

import argparse


def main() -> None:
    # Not at the top: transformers imports whatever is called "kernels" while `models` loads it.
    from models import MODELS, load

    from docc.pytorch import explain

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--html", help="also write the page to this file")
    arguments = parser.parse_args()
    report = explain(*load(arguments.model))
    print(report)
    if arguments.html:
        report.save(arguments.html)


if __name__ == "__main__":
    main()
