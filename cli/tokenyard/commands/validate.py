"""`tokenyard validate`: checks manifests offline."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tokenyard.commands.options import ManifestFiles, MoreFiles, exit_on

if TYPE_CHECKING:
    from tokenyard_core.manifests import Loaded, Problem


def validate(
    file: ManifestFiles = None,
    more_files: MoreFiles = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the resources, with defaults filled in.")
    ] = False,
) -> None:
    """Check manifests, without a cluster or the models' files, which `render` reads."""
    import json

    from tokenyard_core.manifests import ManifestError, load, read_files, warnings
    from tokenyard_core.specs import Model

    paths = [*(file or ()), *(more_files or ())]
    if not paths:
        raise typer.BadParameter("name a manifest to check", param_hint="-f")
    with exit_on(ManifestError, status=1, prefix=""):
        loaded = load(read_files(paths))
        if problems := list(_unrenderable(loaded)):
            raise ManifestError(problems)

    for note in loaded.skipped:
        typer.echo(f"note: {note}", err=True)
    for warning in warnings(loaded):
        typer.echo(f"warning: {warning}", err=True)
    if not as_json:
        for each in loaded.manifests:
            valid = f"{each.resource.kind} {each.resource.name} is valid"
            typer.echo(each.document.problem((), valid))
        return
    filled = []
    for manifest in loaded.manifests:
        filled.append(manifest.resource.model_dump(mode="json", exclude_none=True))
        if isinstance(manifest.resource, Model):
            filled[-1]["spec"]["servedName"] = manifest.resource.served_name
    typer.echo(json.dumps(filled, indent=2))


def _unrenderable(loaded: "Loaded") -> "Iterator[Problem]":
    """What the operator would refuse, whatever the model's files say."""
    from tokenyard_core.offerings.spec_checks import spec_problems
    from tokenyard_core.specs import Model

    for manifest in loaded.manifests:
        if not isinstance(model := manifest.resource, Model):
            continue
        if problems := list(spec_problems(model, loaded.pools)):
            yield from (manifest.document.problem(*each) for each in problems)
        elif model.spec.pod_template or model.spec.gpu_sharing:
            from tokenyard_operator.render import engine_pod, host_endpoint
            from tokenyard_operator.render.overrides import RenderError

            field = "podTemplate"
            try:
                if model.spec.pod_template:
                    engine_pod.check(model)
                if model.spec.gpu_sharing:
                    field = "gpuSharing"
                    host_endpoint.check(model)
            except RenderError as error:
                yield manifest.document.problem(("spec", field), str(error))
