"""`dmast info`."""

import json
from typing import Any

import click


@click.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(store: str, as_json: bool) -> None:
    """Show the extent of STORE, its model, the model's held-out error, and the last update."""
    from dmast.api.info import info

    facts = info(store)
    click.echo(json.dumps(facts, indent=2) if as_json else _text(facts))


def _text(facts: dict[str, Any]) -> str:
    from dmast.api.update import Update

    rows = [("store", f"{facts['store']} (format version {facts['format_version']})")]
    for dim, own in facts["extent"].items():
        rows.append(
            (dim, f"{own['size']:,}" + (f", {own['first']} to {own['last']}" if "first" in own else ""))
        )
    for name, own in facts["variables"].items():
        rmse = (
            "not measured" if own.get("rmse") is None else f"{own['rmse']:.3g} {own['units'] or ''}".strip()
        )
        choices = (f"{key} {_word(value)}" for key, value in own.items() if key not in ("units", "rmse"))
        rows += [(name, f"held-out RMSE {rmse}"), ("", ", ".join(choices))]
    rows.append(("model", f"chosen on {facts['chosen_at']:,} steps, and again at {facts['refit_at']:,}"))
    if last := facts["last_update"]:
        done = Update(last["added"], last["revised"], last["refilled"], last["refitted"])
        rows.append(("updates", f"{facts['updates']:,}; the last at {last['at']}: {done}"))
    else:
        rows.append(("updates", f"none since the fill at {facts['written'][:19]}Z"))
    width = max(len(key) for key, _ in rows)
    return "\n".join(f"{key:<{width}}  {value}" for key, value in rows)


def _word(value: Any) -> str:
    if isinstance(value, list):
        return "/".join(map(_word, value)) or "none"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return f"{value:.4g}" if isinstance(value, float) else str(value)
