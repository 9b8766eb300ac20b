"""Each kernel's time against its floor: python benchmarks/floors.py resnet18"""

import argparse

from models import MODELS, load

import docc.pytorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=MODELS)
parser.add_argument("--html", help="also write the page to this file")
arguments = parser.parse_args()
report = docc.pytorch.explain(*load(arguments.model))
print(report)
if arguments.html:
    report.save(arguments.html)
