"""`rocroller arch`: the target records."""

from __future__ import annotations

import click
import yaml

from rocroller import files
from rocroller.target import chips, isa_xml, lookup, overrides


@click.group(invoke_without_command=True)
@click.pass_context
def arch(context: click.Context) -> None:
    """List, show and export the target records. ROCROLLER_ARCHITECTURE_FILE overrides them."""
    if context.invoked_subcommand is None:
        context.invoke(list_)


@arch.command("list")
def list_() -> None:
    """One line for each chip."""
    click.echo(f"{'chip':<9}{'family':<8}{'wave':>5}{'CUs':>5}{'LDS KiB':>9}  matrix types")
    for chip in chips().values():
        types = " ".join(dict.fromkeys(row.a.name for row in chip.instructions))
        types = types or ("none" if chip.is_amd else "those of wgmma")
        sizes = f"{chip.wave_size:>5}{chip.compute_units:>5}{chip.lds_bytes // 1024:>9}"
        click.echo(f"{chip.name:<9}{chip.family:<8}{sizes}  {types}")


@arch.command()
@click.argument("chip")
def show(chip: str) -> None:
    """Print one chip's record."""
    target = lookup(chip)
    data = {"name": target.arch} | overrides.to_data(target)
    del data["instructions"]
    rows = {f"{r.mnemonic} ({r.a} x {r.b})": f"{r.cycles} cycles" for r in target.instructions}
    click.echo(yaml.safe_dump(data, sort_keys=False, default_flow_style=None), nl=False)
    click.echo(yaml.safe_dump({"instructions": rows}, sort_keys=False), nl=False)


@arch.command()
@click.argument("path")
@click.option("--arch", "names", multiple=True, help="Only this chip; may be repeated.")
def export(path: str, names: tuple[str, ...]) -> None:
    """Write the records to a .yaml or .msgpack file."""
    files.write(path, overrides.dumps(map(lookup, names or chips()), path))
    click.echo(f"Wrote: {path}")


@arch.command("import")
@click.argument("xml")
@click.option("--arch", "name", required=True, help="The chip that the file describes.")
@click.option("-o", "--output", required=True, help="The .yaml or .msgpack file to write.")
def import_(xml: str, name: str, output: str) -> None:
    """Write a chip's record with the instructions that AMD's ISA XML lists."""
    found = isa_xml.imported(xml, lookup(name))
    files.write(output, overrides.dumps([found.target], output))
    rows = len({row.mnemonic for row in found.target.instructions})
    click.echo(
        f"{found.architecture}: {found.instructions} instructions, {rows} matrix ones in use"
    )
    if found.unused:
        click.echo(f"Not used, as the generator has no layout for them: {' '.join(found.unused)}")
    click.echo(f"Wrote: {output}")
