"""`docc compile`. Front ends offer kinds of file through the entry points `docc.exporters`."""

from __future__ import annotations

from argparse import Namespace
from importlib.metadata import entry_points
from pathlib import Path

from docc.cli import Commands
from docc.errors import FormatError, UnsupportedError


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("compile", help="turn a saved program into an exported folder")
    parser.add_argument("file", type=Path, help="a .pt2 file from torch.export.save; it is trusted")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "-t",
        "--target",
        action="append",
        help='"name" or "name:arch", as `docc targets` lists; may be repeated (default: the CPU)',
    )
    parser.add_argument("--math", choices=("fast", "strict"), default="fast")
    parser.add_argument("--tune", action="store_true", help="measure kernels on this machine")
    parser.add_argument("--quantize", help="multiply in a lower precision: bf16, int8 or int4")
    parser.set_defaults(action=_compile)


def _compile(arguments: Namespace) -> None:
    file: Path = arguments.file
    if not file.is_file():
        raise FormatError(f"{file} is not a file")
    exporters = entry_points(group="docc.exporters")
    if (kind := file.suffix.lower().lstrip(".")) not in exporters.names:
        known = ", ".join(f".{name}" for name in sorted(exporters.names))
        raise UnsupportedError(
            f"cannot compile {file}: "
            + (
                f"expected a file ending in {known}"
                if known
                else "install docc-torch for .pt2 files"
            )
        )
    export = exporters[kind].load()
    options = {name: getattr(arguments, name) for name in ("math", "tune", "quantize")}
    export(file, arguments.output, arguments.target, **options)
    print(f"wrote {arguments.output}")
